// When each step would run if it started as soon as those it waits for had ended.

function planTimeline() {
  const spans = new Map();
  const busyUntil = [];
  const outer = steps.filter((step) => !step.inside);
  for (const step of outer) {
    const awaited = (step.waits ?? []).map((name) => spans.get(stepNamed.get(name)));
    const start = largest(awaited.map((span) => span.end));
    const end = start + ((measured ? step.microseconds : floorOf(step)) ?? 0);
    const free = [...awaited.map((span) => span.lane).sort((a, b) => a - b), ...busyUntil.keys()];
    const lane = free.find((each) => busyUntil[each] <= start) ?? busyUntil.length;
    busyUntil[lane] = end;
    spans.set(step, { start, end, lane });
  }
  const beside = (step) => {
    const own = spans.get(step);
    const meets = ({ start, end }) => Math.max(start, own.start) < Math.min(end, own.end);
    return own ? outer.filter((other) => other !== step && meets(spans.get(other))) : [];
  };
  const lanes = busyUntil.length;
  return { spans, lanes, overlaps: lanes > 1, length: largest(busyUntil), beside };
}

// Returns a function that marks a step.
function drawTimeline() {
  const { spans, lanes, length } = timeline;
  const holder = byId("timeline");
  const blocks = new Map([...spans].map(([step, { start, end, lane }]) => {
    const block = svg("rect", {
      class: `block ${kindOf(step)}${step.microseconds === null ? " unmeasured" : ""}`, "data-step": step.position,
      x: start, width: Math.max(end - start, length / 1000), y: lane + 0.08, height: 0.84,
    }, svg("title", {}, `${step.position + 1}. ${shown(step.name)}: ${duration(end - start)}`));
    block.addEventListener("click", () => choose(step));
    return [step, block];
  }));
  holder.style.height = `${Math.min(14 * lanes, 98)}px`;
  holder.append(svg("svg", { viewBox: `0 0 ${length} ${lanes}`, preserveAspectRatio: "none" }, [...blocks.values()]));
  const inRow = sum([...spans.values()].map(({ start, end }) => end - start));
  byId("timeline-caption").append(html("b", {}, "Steps side by side"),
    ` If each takes its ${measured ? "own time" : "floor"} and starts once those it waits for end: ` +
    `${duration(length)}, against ${duration(inRow)} one after another.`);
  byId("timeline-figure").hidden = false;
  const byStart = [...spans.keys()].sort((a, b) => spans.get(a).start - spans.get(b).start);
  const moveSlider = slider(holder, byStart, choose, (step) => `starts at ${duration(spans.get(step).start)}`);
  return (step) => {
    holder.querySelector(".chosen")?.classList.remove("chosen");
    blocks.get(step)?.classList.add("chosen");
    moveSlider(step);
  };
}
