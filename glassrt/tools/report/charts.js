// Time and memory, with the steps in order from left to right.

const HEIGHT = 100;
const HEADROOM = 1.16; // for the label of the scale

// Returns a function that moves the chart's cursor.
function chart(holder, shapes, scale, describe) {
  const cursor = svg("rect", { class: "cursor", y: 0, width: 1, height: HEIGHT });
  const box = { viewBox: `0 0 ${steps.length} ${HEIGHT}`, preserveAspectRatio: "none" };
  holder.append(svg("svg", box, cursor, shapes), html("span", { class: "scale" }, scale));
  const stepAt = (event) => {
    const { left, width } = holder.getBoundingClientRect();
    const position = Math.floor(((event.clientX - left) / width) * steps.length);
    return steps[Math.max(0, Math.min(steps.length - 1, position))];
  };
  holder.addEventListener("mousemove", (event) => {
    const step = stepAt(event);
    holder.title = `${step.position + 1}. ${shown(step.name)}: ${describe(step)}`;
  });
  holder.addEventListener("click", (event) => choose(stepAt(event)));
  return (step) => cursor.setAttribute("x", step.position);
}

function drawTimes() {
  const most = largest(steps.flatMap((step) => [step.microseconds, floorOf(step)]));
  const height = (time) => (HEIGHT * time) / (most * HEADROOM || 1);
  const bars = steps.map((step) => {
    const tall = height(step.microseconds ?? floorOf(step) ?? 0);
    const kind = kindOf(step) + (step.microseconds === null ? " unmeasured" : "");
    const place = { x: step.position + 0.06, width: 0.88, y: HEIGHT - tall, height: tall };
    return svg("rect", { class: kind, ...place });
  });
  const floors = steps.filter((step) => step.floor)
    .map((step) => `M${step.position} ${HEIGHT - height(floorOf(step))}h1`).join("");
  byId("time-caption").append(
    html("b", {}, measured ? "Time per step" : "Floor per step"),
    ...Object.entries(KINDS).map(([kind, name]) => html("span", { class: `key ${kind}` }, name)),
    html("span", { class: "key floor" }, "floor"));
  return chart(byId("time-chart"), [bars, svg("path", { class: "outline", d: floors })],
    `up to ${duration(most)}`,
    (step) => `${duration(step.microseconds)}, floor ${duration(floorOf(step))}`);
}

function drawMemory() {
  const values = tensors.filter((tensor) => tensor.alive);
  for (const step of steps) step.liveBytes = 0;
  for (const { alive: [first, last], bytes } of values) {
    for (let position = first; position <= last; position++) steps[position].liveBytes += bytes;
  }
  const peak = largest(steps.map((step) => step.liveBytes));
  const top = Math.max(peak, report.arena_bytes);
  const height = (bytes) => (HEIGHT * bytes) / (top * HEADROOM || 1);
  const placed = values.filter((tensor) => tensor.offset !== null);
  const blocks = placed.map(({ alive: [first, last], offset, bytes, written_by }) =>
    svg("rect", {
      class: `tensor ${kindOf(steps[written_by[0] ?? first])}`,
      x: first, width: last - first + 1, y: HEIGHT - height(offset + bytes), height: height(bytes),
    }));
  const line = `M0 ${HEIGHT}${steps.map((step) => `V${HEIGHT - height(step.liveBytes)}h1`).join("")}`;
  const area = placed.length ? null : svg("path", { class: "live", d: `${line}V${HEIGHT}Z` });
  byId("memory-caption").append(
    html("b", {}, "Memory over time"),
    placed.length ? " A block is a tensor's place in the arena." : "",
    html("span", { class: "key floor" }, "in use"));
  return chart(byId("memory-chart"), [blocks, area, svg("path", { class: "outline", d: line })],
    `at most ${size(peak)} in use`, (step) => `${size(step.liveBytes)} in use`);
}
