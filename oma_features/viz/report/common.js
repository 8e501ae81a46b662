// The data, the chosen image, and what all parts of the page draw with.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const { images, summary } = data;
const isScan = summary.job === "object";
const loops = summary.loop_closures ?? [];

const theme = getComputedStyle(document.documentElement);
const palette = Object.fromEntries(
  ["text", "faint", "line", "posed", "keyframe", "interpolated", "failed", "loop", "other"]
    .map((name) => [name, theme.getPropertyValue(`--${name}`)]),
);

const whole = (number) => number.toLocaleString("en");
const pixels = (error) => `${error.toFixed(2)} px`;
const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
const largest = (values) => values.reduce((a, b) => Math.max(a, b), 0);

/** The image's entry in the legend, and its colour. */
function kindOf(image) {
  if (image.model === null) return [image.status === "lost" ? "object lost" : "no pose", palette.failed];
  if (image.keyframe) return ["keyframe", palette.keyframe];
  if (image.status === "interpolated") return ["interpolated", palette.interpolated];
  return image.model ? ["in a smaller model", palette.other] : ["posed", palette.posed];
}
const colourOf = (image) => kindOf(image)[1];

/** Strings among the children become text nodes, so a file name is never read as HTML. */
function make(tag, { colour, ...properties } = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  if (colour) element.style.setProperty("--colour", colour);
  element.append(...children);
  return element;
}

let selected = Math.max(0, images.findIndex((image) => image.model === 0));
const onSelect = (listener) => document.addEventListener("choose", listener);
function select(position) {
  if (position === undefined || position === selected) return;
  selected = clamp(position, 0, images.length - 1);
  document.dispatchEvent(new Event("choose"));
}

/** Call `draw(context, width, height)`, in CSS pixels, on each resize. Returns a function that asks for a redraw. */
function painter(canvas, draw) {
  let waiting = false;
  function paint() {
    waiting = false;
    const { clientWidth: width, clientHeight: height } = canvas, density = Math.min(devicePixelRatio, 2);
    if (!width || !height) return;
    Object.assign(canvas, { width: width * density, height: height * density });
    const context = canvas.getContext("2d");
    context.scale(density, density);
    context.font = "12px system-ui, sans-serif";
    draw(context, width, height);
  }
  function redraw() {
    if (!waiting) requestAnimationFrame(paint);
    waiting = true;
  }
  new ResizeObserver(redraw).observe(canvas);
  return redraw;
}

function stroke(context, colour, points) {
  context.strokeStyle = colour;
  context.beginPath();
  for (const [x, y] of points) context.lineTo(x, y);
  context.stroke();
}

function dot(context, colour, [x, y], radius) {
  context.fillStyle = colour;
  context.beginPath();
  context.arc(x, y, radius, 0, 2 * Math.PI);
  context.fill();
}

function label(context, text, x, y, align = "left") {
  Object.assign(context, { fillStyle: palette.faint, textAlign: align });
  context.fillText(text, x, y);
}

/** The key of the place nearest to the pointer, if one is near. `places` maps keys to [x, y]. */
function nearest(places, event) {
  let best, reach = 18;
  for (const [key, [x, y]] of places) {
    const distance = Math.hypot(x - event.offsetX, y - event.offsetY);
    if (distance < reach) [best, reach] = [key, distance];
  }
  return best;
}
