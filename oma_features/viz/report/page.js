// The page's text, and starting its parts.

const duration = (seconds) => (seconds < 120 ? `${seconds.toFixed(1)} s` : `${(seconds / 60).toFixed(1)} min`);
const entry = ([term, value]) => [make("dt", {}, term), make("dd", {}, String(value))];
const known = (rows) => rows.filter(([, value]) => value !== null && value !== undefined);
const tiles = (rows) => known(rows).map((row) => make("div", {}, ...entry(row)));

function link(position) {
  function onclick() {
    select(position);
    byId("stage").scrollIntoView({ block: "nearest" });
  }
  return make("button", { onclick }, images[position].name);
}

function writeHeader() {
  const posed = images.filter((image) => image.model !== null).length, problems = data.findings.length;
  document.title = document.querySelector("h1").textContent = isScan ? "Object scan" : "Reconstruction";
  byId("version").textContent = `${summary.generator} ${summary.version}`;
  const [verdict, colour] = summary.good === false ? ["Not a good scan", palette.failed]
    : problems ? [`${problems} thing${problems > 1 ? "s" : ""} to check`, palette.interpolated]
    : ["No problems found", palette.keyframe];
  byId("verdict").replaceWith(make("span", { id: "verdict", colour }, verdict));
  const ofScan = [["Interpolated", "interpolated"], ["Keyframes", "keyframes"], ["Loop closures", "loop_closures"]];
  const figures = [
    [isScan ? "Frames posed" : "Images posed", `${whole(posed)} of ${whole(images.length)}`],
    ...(isScan ? ofScan.map(([term, key]) => [term, whole(summary.counts[key])]) : [["Models", summary.models.length]]),
    ["Points", whole(data.views.reduce((sum, view) => sum + view.points, 0))],
    ["Median error", data.errors ? pixels(data.errors.median) : "none"],
    ["Time", duration(summary.seconds.total)],
  ];
  byId("figures").append(...tiles(figures));
}

function writeFindings() {
  byId("findings").hidden = !data.findings.length;
  for (const { text, remedy, images: positions } of data.findings) {
    const items = positions.map((position) => make("li", {}, link(position), " ", images[position].reason ?? ""));
    const list = make("ul", {}, ...items), advice = make("span", { className: "remedy" }, remedy);
    const which = items.length > 3 ? make("details", {}, make("summary", {}, "Which?"), list) : list;
    byId("findings").append(make("article", {}, make("p", {}, text, " ", advice), which));
  }
}

function writeSelected() {
  const image = images[selected], posed = image.model !== null;
  const facts = known([
    ["Status", image.keyframe ? `${image.status}, keyframe` : image.status],
    ["Model", posed ? `sparse/${image.model}` : null],
    ["Time", image.time_s === null ? null : `${image.time_s.toFixed(2)} s`],
    ["Points", posed ? whole(image.points) : null],
    ["Median error", image.error_px === null ? null : pixels(image.error_px)],
    ["Pairs", image.pairs],
    ["Mask area", "mask_share" in image ? `${(100 * image.mask_share).toFixed(1)}%` : null],
  ]).flatMap(entry);
  // Frames near each other look alike, so a neighbour stands in for one that has no thumbnail.
  const pictured = isScan && posed ? images.slice(0, selected + 1).findLast((other) => other.thumbnail) ?? image : image;
  byId("selected").replaceChildren(
    pictured.thumbnail ? make("img", { src: pictured.thumbnail, alt: "" }) : make("div", { className: "blank" }, "No thumbnail"),
    make("h3", {}, image.name),
    make("dl", { className: "facts" }, ...facts),
    make("p", { className: "note" }, image.reason ?? (pictured === image ? "" : `The picture is of ${pictured.name}.`)),
  );
}

function writeStrip() {
  const kinds = new Map([...images.map(kindOf), ...(loops.length ? [["loop closure", palette.loop]] : [])]);
  byId("timeline-title").textContent = isScan ? "Timeline and masks" : "Images";
  byId("legend").append(...[...kinds].map(([name, colour]) => make("span", { colour }, name)));

  const strip = byId("strip"), cards = new Map();
  images.forEach((image, position) => {
    if (!image.thumbnail) return;
    const properties = { title: image.name, colour: colourOf(image), onclick: () => select(position) };
    const picture = make("img", { src: image.thumbnail, alt: "" });
    cards.set(position, make("button", properties, picture, make("span", {}, image.name)));
  });
  strip.append(...cards.values());
  onSelect(() => {
    for (const [position, card] of cards) card.ariaPressed = position === selected;
    const card = [...cards].find(([position]) => position >= selected)?.[1] ?? strip.lastChild;
    if (!card) return;
    strip.scrollLeft = clamp(strip.scrollLeft, card.offsetLeft + card.offsetWidth - strip.clientWidth, card.offsetLeft);
  });
}

function writeWorst() {
  const fitted = [...images.keys()].filter((position) => images[position].error_px !== null);
  for (const position of fitted.sort((a, b) => images[b].error_px - images[a].error_px).slice(0, 5)) {
    const { points, pairs, error_px } = images[position];
    const cells = [link(position), whole(points), whole(pairs), pixels(error_px)];
    byId("worst").append(make("tr", {}, ...cells.map((cell) => make("td", {}, cell))));
  }
}

function writeRun() {
  const { total, ...stages } = summary.seconds, longest = largest(Object.values(stages)) || 1;
  for (const [stage, seconds] of Object.entries(stages)) {
    const bar = make("div", { className: "bar", style: `width: ${(100 * seconds) / longest}%` });
    byId("seconds").append(make("span", {}, stage), bar, make("span", { className: "value" }, duration(seconds)));
  }
  const credit = ({ name, trained_by = "nobody" }) => (trained_by === "nobody" ? name : `${name} by ${trained_by}`);
  const models = Object.entries(summary.checkpoints).map(([role, checkpoint]) => [role, credit(checkpoint)]);
  const { settings, mapper, intrinsics } = summary;
  byId("settings").append(...tiles(Object.entries({ ...settings, ...Object.fromEntries(models), mapper, intrinsics })));
}

writeHeader();
writeFindings();
writeSelected();
onSelect(writeSelected);
writeStrip();
writeWorst();
writeRun();
startTimeline();
startGraph();
const parts = [["stage", data.views.length, startViewer], ["errors", data.errors, startHistogram], ["matches", data.samples.length, startSamples]];
for (const [id, hasContent, start] of parts) {
  if (hasContent) start();
  else byId(id).hidden = true;
}
