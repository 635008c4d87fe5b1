// Time and memory, with the steps in order from left to right.

const HEIGHT = 100;
const HEADROOM = 1.16; // for the label of the scale
const REACH = 3; // pixels; a click on memory takes the tallest step this near, as a peak may be thinner than one

// Lets keys move along a chart. Returns a function that tells it the chosen step.
function slider(holder, order, pick, describe) {
  let position = 0;
  filled(holder, { tabindex: 0, role: "slider", "aria-valuemin": 1, "aria-valuemax": order.length }, []);
  holder.addEventListener("keydown", (event) => {
    const to = event.key === "Enter" ? position
      : movedByKey(event, position, order.length, ["ArrowLeft", "ArrowRight"]);
    if (to !== undefined) pick(order[to]);
    if (event.key === "Enter") revealPanel();
  });
  return (step) => {
    if (!order.includes(step)) return;
    position = order.indexOf(step);
    const text = `${step.position + 1}. ${shown(step.name)}: ${describe(step)}`;
    filled(holder, { "aria-valuenow": position + 1, "aria-valuetext": text }, []);
  };
}

// Returns a function that moves the chart's cursor.
function chart(holder, shapes, scale, { describe, pick, heightOf = () => 0 }) {
  const cursor = svg("rect", { class: "cursor", y: 0, width: 1, height: HEIGHT });
  const box = { viewBox: `0 0 ${steps.length} ${HEIGHT}`, preserveAspectRatio: "none" };
  holder.append(svg("svg", box, cursor, shapes), html("span", { class: "scale" }, scale));
  const stepAt = (event) => {
    const { left, width } = holder.getBoundingClientRect();
    const at = (x) => Math.max(0, Math.min(steps.length - 1, Math.floor(((x - left) / width) * steps.length)));
    const reach = width / steps.length < 2 * REACH ? REACH : 0;
    return steps.slice(at(event.clientX - reach), at(event.clientX + reach) + 1)
      .reduce((best, step) => (heightOf(step) > heightOf(best) ? step : best), steps[at(event.clientX)]);
  };
  holder.addEventListener("mousemove", (event) => {
    const step = stepAt(event);
    holder.title = `${step.position + 1}. ${shown(step.name)}: ${describe(step)}`;
  });
  holder.addEventListener("click", (event) => {
    pick(stepAt(event));
    if (isPanelOutOfSight()) revealPanel();
  });
  const moveSlider = slider(holder, steps, pick, describe);
  return (step) => {
    cursor.setAttribute("x", step?.position ?? -2);
    moveSlider(step);
  };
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
    `up to ${duration(most)}`, {
      describe: (step) => `${duration(step.microseconds)}, floor ${duration(floorOf(step))}`,
      pick: choose,
    });
}

function drawMemory() {
  const values = tensors.filter((tensor) => tensor.alive);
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
    html("span", { class: "key floor" }, "in use"), " ",
    html("a", { href: `#memory-${steps.findIndex((step) => step.liveBytes === peak) + 1}` }, "Show the peak"));
  return chart(byId("memory-chart"), [blocks, area, svg("path", { class: "outline", d: line })],
    `at most ${size(peak)} in use`, {
      describe: (step) => `${size(step.liveBytes)} in use`,
      heightOf: (step) => step.liveBytes,
      pick: (step) => go(`memory-${step.position + 1}`),
    });
}
