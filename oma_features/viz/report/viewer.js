// The 3D view. Points are drawn into a pixel buffer with a depth test, which needs no WebGL.

const FOCAL = 1.3; // In lengths of the view's shorter side.
const NEAR = 0.02;
const FRAME_MS = 14; // What drawing the points may take while the view moves.

const bytesOf = (text) => {
  const binary = atob(text), bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  return bytes;
};
const inner = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
const plus = (a, b, factor) => a.map((value, i) => value + factor * b[i]);

/** Draw the first `count` points. `axes` and `shift` take the world to the eye's frame. */
function splat({ xyz, colours }, count, axes, shift, focal, size, frame, depths) {
  const { width, height } = frame, target = new Uint32Array(frame.data.buffer).fill(0);
  const [a, b, c, d, e, f, g, h, k] = axes.flat(), [tx, ty, tz] = shift;
  const left = (width - size + 1) / 2, top = (height - size + 1) / 2;
  depths.fill(Infinity);
  for (let i = 0; i < count; i++) {
    const x = xyz[3 * i], y = xyz[3 * i + 1], z = xyz[3 * i + 2], depth = g * x + h * y + k * z + tz;
    const u = left + ((a * x + b * y + c * z + tx) * focal) / depth;
    const v = top + ((d * x + e * y + f * z + ty) * focal) / depth;
    if (!(depth > NEAR && u >= 0 && v >= 0 && u < width - size && v < height - size)) continue;
    for (let row = 0, start = (v | 0) * width + (u | 0); row < size; row++, start += width) {
      for (let at = start; at < start + size; at++) {
        if (depth < depths[at]) {
          depths[at] = depth;
          target[at] = colours[i];
        }
      }
    }
  }
}

function startViewer() {
  const canvas = byId("cameras"), pointers = new Map(), places = new Map();
  let view, cloud, eye, reach, frame, depths, resting, travelled;
  let moving = false, partial = false, affordable = Infinity;

  function pose() {
    const [cy, sy, cp, sp] = [Math.cos(eye.yaw), Math.sin(eye.yaw), Math.cos(eye.pitch), Math.sin(eye.pitch)];
    const axes = [[cy, 0, -sy], [-sp * sy, cp, -sp * cy], [cp * sy, sp, cp * cy]];
    return [axes, axes.map((axis, i) => (i === 2 ? eye.distance : 0) - inner(axis, eye.target))];
  }

  const drawPoints = painter(byId("points"), (context, cssWidth) => {
    const { width, height } = context.canvas, start = performance.now();
    if (frame?.width !== width || frame.height !== height) {
      [frame, depths] = [new ImageData(width, height), new Float32Array(width * height)];
    }
    const count = Math.min(cloud.colours.length, moving ? affordable : Infinity);
    partial = count < cloud.colours.length;
    const size = Math.max(1, Math.round((byId("point-size").value * width) / cssWidth));
    splat(cloud, count, ...pose(), FOCAL * Math.min(width, height), size, frame, depths);
    affordable = Math.max(40000, Math.round((count * FRAME_MS) / (performance.now() - start + 0.1)));
    context.putImageData(frame, 0, 0);
  });

  const drawCameras = painter(canvas, (context, width, height) => {
    places.clear();
    if (!byId("show-cameras").checked) return;
    const [axes, shift] = pose(), focal = FOCAL * Math.min(width, height);
    const project = (point) => {
      const [x, y, z] = axes.map((axis, i) => inner(axis, point) + shift[i]);
      return z > NEAR ? [width / 2 + (focal * x) / z, height / 2 + (focal * y) / z, z] : null;
    };
    const isCovered = ([x, y, z]) =>
      isScan && depths?.[Math.floor((y * frame.height) / height) * frame.width + Math.floor((x * frame.width) / width)] < z;
    const usual = reach * clamp(0.55 / Math.sqrt(view.cameras.length), 0.025, 0.11);
    function frustum({ image, at, right, down, ahead }, colour, length) {
      const corner = (x, y) => plus(at, plus(plus(ahead, right, x), down, y), length);
      const corners = [at, corner(-1, -1), corner(1, -1), corner(1, 1), corner(-1, 1)].map(project);
      if (corners.includes(null)) return;
      context.globalAlpha = isCovered(corners[0]) ? 0.2 : 1;
      stroke(context, colour, [0, 1, 2, 0, 3, 4, 0, 1, 4, 3, 2].map((i) => corners[i]));
      places.set(image, corners[0]);
    }
    context.lineJoin = "round";
    context.lineWidth = view.cameras.length > 100 ? 0.5 : 1;
    for (const camera of view.cameras) {
      const image = images[camera.image];
      frustum(camera, colourOf(image), usual * (isScan ? (image.keyframe ? 1.3 : 0.6) : 1));
    }
    context.lineWidth = 2;
    const chosen = view.cameras.find((camera) => camera.image === selected);
    if (chosen) frustum(chosen, "white", Math.max(usual, 0.08 * reach));
  });

  function redraw() {
    drawPoints();
    drawCameras();
  }

  function moved() {
    moving = true;
    clearTimeout(resting);
    resting = setTimeout(() => {
      moving = false;
      if (partial) redraw();
    }, 150);
    redraw();
  }

  function reset() {
    const distances = view.cameras.map(({ at }) => Math.hypot(...at)).sort((a, b) => a - b);
    reach = clamp(distances[Math.floor(0.8 * distances.length)], 1, 5);
    eye = { yaw: 0.35, pitch: 0.5, distance: 1.3 + 1.6 * reach, target: [0, 0, 0] };
    redraw();
  }

  function show(position) {
    view = data.views[position];
    const rgb = bytesOf(view.rgb), colours = new Uint32Array(rgb.length / 3);
    for (let i = 0; i < colours.length; i++) {
      colours[i] = 0xff000000 | (rgb[3 * i + 2] << 16) | (rgb[3 * i + 1] << 8) | rgb[3 * i];
    }
    cloud = { xyz: new Float32Array(bytesOf(view.xyz).buffer), colours };
    const part = colours.length < view.points ? `${whole(colours.length)} of ` : "";
    byId("shown").textContent = `${part}${whole(view.points)} points`;
    byId("point-size").value = colours.length > 3000 ? 2 : 3;
    const some = rgb.subarray(0, 3000);
    byId("light").checked = some.reduce((sum, level) => sum + level, 0) < 100 * some.length; // The cloud is dark.
    byId("model").selectedIndex = position;
    reset();
  }

  function turn(x, y) {
    eye.yaw += x / 160;
    eye.pitch = clamp(eye.pitch + y / 160, -Math.PI / 2, Math.PI / 2);
    moved();
  }

  function slide(x, y) {
    const [[right, down]] = pose(), step = -eye.distance / (FOCAL * Math.min(canvas.clientWidth, canvas.clientHeight));
    eye.target = plus(plus(eye.target, right, x * step), down, y * step);
    moved();
  }

  function zoom(factor) {
    eye.distance = clamp(eye.distance / factor, 0.05, 500);
    moved();
  }

  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, [event.clientX, event.clientY]);
    travelled = 0;
  };
  canvas.onpointermove = (event) => {
    const last = pointers.get(event.pointerId), now = [event.clientX, event.clientY];
    if (!last) return;
    const [x, y] = plus(now, last, -1), other = [...pointers.values()].find((place) => place !== last);
    pointers.set(event.pointerId, now);
    travelled += Math.hypot(x, y);
    if (other) {
      zoom((Math.hypot(...plus(now, other, -1)) + 1) / (Math.hypot(...plus(last, other, -1)) + 1));
      slide(x / 2, y / 2);
    } else if (event.shiftKey || event.buttons > 1) slide(x, y);
    else turn(x, y);
  };
  canvas.onlostpointercapture = (event) => pointers.delete(event.pointerId);
  canvas.onclick = (event) => void (travelled < 4 && select(nearest(places, event)));
  canvas.oncontextmenu = (event) => event.preventDefault();
  canvas.onwheel = (event) => {
    if (document.activeElement !== canvas && !event.ctrlKey) return; // The wheel is scrolling the page past the view.
    event.preventDefault();
    zoom(Math.exp(-clamp(event.deltaY, -100, 100) / 500));
  };
  canvas.onkeydown = (event) => {
    const step = { ArrowLeft: [-15, 0], ArrowRight: [15, 0], ArrowUp: [0, -15], ArrowDown: [0, 15] }[event.key];
    const factor = { "+": 1.2, "=": 1.2, "-": 1 / 1.2 }[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey || !(step || factor)) return;
    event.preventDefault();
    if (step) turn(...step);
    else zoom(factor);
  };

  const option = ({ model, cameras }) => make("option", {}, `sparse/${model}: ${cameras.length} images`);
  byId("model").append(...data.views.map(option));
  byId("model").hidden = data.views.length < 2;
  byId("model").onchange = (event) => select(data.views[event.target.selectedIndex].cameras[0].image);
  byId("tools").oninput = redraw;
  byId("reset").onclick = reset;
  onSelect(() => {
    const position = data.views.findIndex(({ model }) => model === images[selected].model);
    if (position >= 0 && data.views[position] !== view) show(position);
    drawCameras();
  });
  show(0);
}
