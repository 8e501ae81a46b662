// The timeline, the view graph, the histogram of errors and the sample matches.

function startTimeline() {
  const canvas = byId("timeline"), LEFT = 72, top = loops.length ? 34 : 4;
  const rows = [["Points", "points", whole], ["Error", "error_px", pixels]];
  const stepOf = (width) => (width - LEFT) / images.length;
  const tick = ({ name, time_s }, position) =>
    isScan ? `frame ${position}${time_s === null ? "" : `, ${time_s.toFixed(1)} s`}` : name.slice(-20);

  const redraw = painter(canvas, (context, width, height) => {
    const step = stepOf(width), middle = (position) => LEFT + (position + 0.5) * step;
    const bar = step > 4 ? Math.min(step - 1.5, 36) : step + 0.3, rowHeight = (height - top - 34) / 2;
    function mark(position, y, length, colour, breadth = bar) {
      context.fillStyle = colour;
      context.fillRect(middle(position) - breadth / 2, y, breadth, length);
    }
    mark(selected, top - 2, height - top - 16, "#ffffff38", Math.max(3, bar + 6));
    label(context, isScan ? "Frames" : "Images", 0, top + 11);
    images.forEach((image, position) => mark(position, top, 14, colourOf(image)));
    images.forEach(({ keyframe }, position) => keyframe && mark(position, top - 4, 18, palette.keyframe, Math.max(2, bar)));
    rows.forEach(([title, key, format], row) => {
      const floor = top + 14 + (row + 1) * rowHeight, most = largest(images.map((image) => image[key]));
      label(context, title, 0, floor - rowHeight + 22);
      label(context, `≤ ${format(most)}`, 0, floor - rowHeight + 37);
      stroke(context, palette.line, [[LEFT, floor + 0.5], [width, floor + 0.5]]);
      images.forEach((image, position) => {
        const length = ((rowHeight - 10) * image[key]) / (most || 1);
        mark(position, floor - length, length, row && image.poor_fit ? palette.failed : "#4d6488");
      });
    });
    context.strokeStyle = palette.loop;
    for (const [a, b] of loops) {
      const rise = clamp((Math.abs(a - b) / images.length) * 40, 10, 28);
      context.beginPath();
      context.ellipse(middle((a + b) / 2), top - 4, (Math.abs(a - b) * step) / 2, rise, 0, Math.PI, 0);
      context.stroke();
    }
    for (let position = 0; position < images.length; position += Math.ceil(170 / step)) {
      const text = tick(images[position], position), x = middle(position) - bar / 2;
      if (x + context.measureText(text).width < width) label(context, text, x, height - 3);
    }
  });

  canvas.onpointerdown = canvas.onpointermove = (event) => {
    if (event.buttons) select(Math.floor((event.offsetX - LEFT) / stepOf(canvas.clientWidth)));
  };
  canvas.onkeydown = (event) => select(selected + ({ ArrowLeft: -1, ArrowRight: 1 }[event.key] ?? 0));
  onSelect(redraw);
}

function startGraph() {
  // Images stand on a ring in their order, model by model, so gaps and loops show without any layout to solve.
  const group = (position) => (isScan ? 0 : (images[position].model ?? summary.models.length));
  const order = [...images.keys()]
    .filter((position) => !isScan || images[position].pairs || images[position].keyframe)
    .sort((a, b) => group(a) - group(b));
  const most = largest(data.edges.map((edge) => edge[2])), places = new Map();
  let centre, pointed;

  function arrange(width, height) {
    const radius = Math.min(width, height) / 2 - 12;
    centre = [width / 2, height / 2];
    order.forEach((position, rank) => {
      const angle = (1.94 * Math.PI * (rank + 0.5)) / order.length + 0.03 * Math.PI;
      places.set(position, plus(centre, [Math.sin(angle), -Math.cos(angle)], radius));
    });
    return clamp((2 * radius) / order.length, 1.5, 6);
  }

  function chord(context, colour, a, b) {
    if (!places.has(a) || !places.has(b)) return;
    const [from, to] = [places.get(a), places.get(b)], between = plus(from, plus(to, from, -1), 0.5);
    const pull = Math.min(0.7, 0.1 + Math.hypot(...plus(to, from, -1)) / (2 * centre[1]));
    context.strokeStyle = colour;
    context.beginPath();
    context.moveTo(...from);
    context.quadraticCurveTo(...plus(between, plus(centre, between, -1), pull), ...to);
    context.stroke();
  }

  painter(byId("edges"), (context, width, height) => {
    const radius = arrange(width, height), crowding = clamp(25 / Math.sqrt(data.edges.length), 0.25, 1);
    context.lineWidth = data.edges.length > 1000 ? 0.5 : 1; // Hairlines are far quicker to draw.
    for (const [a, b, inliers] of data.edges) {
      context.globalAlpha = crowding * (0.15 + (0.85 * inliers) / most);
      chord(context, palette.posed, a, b);
    }
    Object.assign(context, { globalAlpha: 1, lineWidth: 1.5 });
    for (const [a, b] of loops) chord(context, palette.loop, a, b);
    for (const [position, place] of places) dot(context, colourOf(images[position]), place, radius);
    for (const [position, place] of places) {
      if (images[position].model === null) dot(context, palette.failed, place, Math.max(radius, 3));
    }
  });

  const redraw = painter(byId("nodes"), (context, width, height) => {
    const radius = arrange(width, height), focus = pointed ?? selected;
    if (!places.has(focus)) return;
    for (const [a, b] of data.edges) if (a === focus || b === focus) chord(context, "#ffffffa0", a, b);
    dot(context, palette.text, places.get(focus), radius + 2);
    label(context, images[focus].name.slice(-24), 0, 12);
    label(context, `${images[focus].pairs} pairs`, 0, 28);
  });
  byId("nodes").onpointermove = byId("nodes").onpointerleave = (event) => {
    pointed = event.type === "pointermove" ? nearest(places, event) : undefined;
    redraw();
  };
  byId("nodes").onclick = (event) => select(nearest(places, event));
  onSelect(redraw);

  const part = data.edges.length < data.pairs ? `, of which each image's strongest are drawn` : "";
  byId("graph-note").textContent =
    `${whole(data.pairs)} verified pairs${part}. Images run clockwise from the top. Brighter lines have more matches.`;
}

function startHistogram() {
  const { counts, end, median, high } = data.errors;
  painter(byId("histogram"), (context, width, height) => {
    const step = width / counts.length, floor = height - 20, scale = (floor - 18) / largest(counts);
    context.fillStyle = palette.posed;
    counts.forEach((count, bin) => context.fillRect(bin * step, floor, step - 1.5, -count * scale));
    stroke(context, palette.line, [[0, floor + 0.5], [width, floor + 0.5]]);
    label(context, "0", 0, height - 3);
    for (const share of [0.25, 0.5, 0.75]) label(context, +(share * end).toPrecision(3), share * width, height - 3, "center");
    label(context, `≥ ${end} px`, width, height - 3, "right");
    const x = (median / end) * width;
    context.setLineDash([3, 3]);
    stroke(context, palette.text, [[x, 0], [x, floor]]);
    label(context, "median", x + 6, 10);
  });
  byId("error-note").textContent = `Half of the errors are under ${pixels(median)}, and 95% under ${pixels(high)}. ` +
    `Measured on up to ${data.errors_an_image} points of each image.`;
}

function startSamples() {
  const canvas = byId("sample"), GAP = 0.02, LINES = 40;
  let sample, pictures, pointed, places = [];
  const span = () => sample.sides[0].aspect + GAP + sample.sides[1].aspect;

  const redraw = painter(canvas, (context, width, height) => {
    const scale = Math.min(height, width / span());
    let left = (width - scale * span()) / 2;
    const [from, to] = sample.sides.map(({ aspect, xy }, side) => {
      const start = left;
      left += (aspect + GAP) * scale;
      if (pictures[side].complete) context.drawImage(pictures[side], start, 0, aspect * scale, scale);
      return xy.map(([x, y]) => [start + x * aspect * scale, y * scale]);
    });
    places = [...from.entries(), ...to.entries()];
    const xs = from.map(([x]) => x), low = Math.min(...xs), range = Math.max(...xs) - low || 1;
    from.forEach((start, i) => {
      const colour = `hsl(${(300 * (start[0] - low)) / range} 95% 62%)`;
      context.globalAlpha = 0.55;
      if (pointed === undefined && i % Math.ceil(from.length / LINES) === 0) stroke(context, colour, [start, to[i]]);
      context.globalAlpha = 1;
      for (const end of [start, to[i]]) {
        dot(context, "#000000b0", end, 3.2);
        dot(context, colour, end, 2.2);
      }
    });
    if (pointed === undefined) return;
    context.lineWidth = 2;
    stroke(context, "white", [from[pointed], to[pointed]]);
    for (const end of [from[pointed], to[pointed]]) dot(context, "white", end, 4);
  });
  canvas.onpointermove = (event) => {
    pointed = nearest(places, event);
    redraw();
  };

  const tabs = data.samples.map(({ title }, position) => make("button", { onclick: () => show(position) }, title));
  function show(position) {
    [sample, pointed, places] = [data.samples[position], undefined, []];
    const [first, second] = sample.sides;
    pictures = sample.sides.map(({ picture }) => make("img", { src: picture, onload: redraw }));
    canvas.style.aspectRatio = span();
    tabs.forEach((tab, i) => (tab.ariaPressed = i === position));
    const part = first.xy.length < sample.inliers ? `, ${first.xy.length} of them shown` : "";
    byId("sample-note").textContent = `${first.name} and ${second.name}: ${whole(sample.inliers)} verified matches${part}. ` +
      "Both ends of a match have one colour. Point at one to see its line.";
  }
  byId("tabs").append(...tabs);
  show(0);
}
