// The fused graph, drawn beside the list: one step to a row, and a lane for each result in flight.

const LANE_WIDTH = 12;
const WIDEST_GRAPH = 110;

// A step takes the leftmost lane whose result has no reader further down.
function assignLanes() {
  const busyUntil = [];
  for (const step of steps) {
    const free = busyUntil.findIndex((last) => last <= step.position);
    step.lane = free < 0 ? busyUntil.length : free;
    busyUntil[step.lane] = Math.max(step.position, largest([...step.feeds]));
  }
  return busyUntil.length;
}

// Returns the drawing, its width, and a function that highlights one step's edges.
function drawGraph() {
  const lanes = assignLanes();
  const gap = Math.min(LANE_WIDTH, Math.min(WIDEST_GRAPH, innerWidth / 8) / Math.max(1, lanes));
  const x = (step) => 16 + step.lane * gap;
  const y = (step) => (step.position + 0.5) * ROW_HEIGHT;
  const edges = steps.flatMap((from) => [...from.feeds].map((position) => {
    const to = steps[position];
    const [turn, middle] = [y(to) - ROW_HEIGHT, y(to) - ROW_HEIGHT / 2];
    const d = `M${x(from)} ${y(from)}V${turn}C${x(from)} ${middle} ${x(to)} ${middle} ${x(to)} ${y(to)}`;
    return { from, to, path: svg("path", { d, "data-from": from.position, "data-to": position }) };
  }));
  const width = Math.ceil(20 + lanes * gap);
  const dots = steps.map((step) =>
    svg("circle", { cx: x(step), cy: y(step), r: 4.5, class: kindOf(step) }));
  const drawing = svg("svg", { width, height: steps.length * ROW_HEIGHT, "aria-hidden": true },
    edges.map((edge) => edge.path), dots);
  const highlight = (step) => {
    for (const { from, to, path } of edges) {
      const near = path.classList.toggle("near", from === step || to === step);
      if (near) dots[0].before(path); // above the other edges in its lane
    }
  };
  return { drawing, width, highlight };
}
