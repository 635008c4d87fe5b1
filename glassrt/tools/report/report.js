// The summary, the list of steps, and what ties the parts of the page together.

const ORDERS = {
  run: (step) => -step.position,
  time: (step) => step.microseconds ?? -1,
  gap: (step) => (step.microseconds === null ? -Number.MAX_VALUE : step.microseconds - floorOf(step)),
  floor: (step) => floorOf(step) ?? -1,
};
const MOST_FOUND = 50; // nodes that a search lists

function showSummary() {
  const outer = steps.filter((step) => !step.inside);
  const untimed = outer.filter((step) => step.microseconds === null).length;
  const total = duration(report.run_microseconds ?? sum(outer.map((step) => step.microseconds)));
  const floor = duration(outer.some((step) => step.floor) ? sum(outer.map(floorOf)) : null);
  const anchor = (fragment, text) => html("a", { href: `#${fragment}` }, text);
  document.title = `${shown(report.title)} · GlassRT`;
  byId("title").textContent = shown(report.title);
  byId("facts").append(...[
    ["Target", targetOf(report)],
    ["Precision", report.precision],
    ["Weight precision", report.weight_precision],
    ["ONNX nodes", nodes.length && anchor("nodes", `${nodes.length}`)],
    ["Steps", `${steps.length}`],
    ["Launches", launchCounts().map(([kind, count]) => `${count} ${shown(kind)}`).join(", ")],
    ["Time", !measured ? "not measured" : untimed ? `${total}, and ${untimed} untimed` : total],
    ["Floor", floor + (steps.some((step) => step.kind === "loop") ? " with one trip" : "")],
    ["Arena", size(report.arena_bytes)],
    ["Weights", anchor("weights", size(report.weight_bytes))],
    ["State", state.length && anchor("state", size(totalBytes(state)))],
  ].filter(([, value]) => value).map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value))));

  const inputs = report.inputs.map((input) => `${shown(input.name)} [${input.opt.join(", ")}]`);
  const others = inputs.length > 4 ? ` and ${inputs.length - 4} more` : "";
  const sizes = inputs.length ? `Sizes are for ${inputs.slice(0, 4).join(", ")}${others}.` : "";
  const widened = report.target === "cpu" && /16/.test(report.precision)
    && " The cpu target rounds to 16 bits, but holds and multiplies 32.";
  byId("notes").append(
    html("p", { id: "times-note" }, shown(report.notes.times), " ", sizes, widened),
    ...(report.extra_launches ?? []).slice(0, 3).map((why) => html("p", {}, `Extra: ${shown(why)}.`)),
    html("p", {}, report.notes.floors, ` GlassRT ${report.version}.`));
}

function showNodesFound(wanted) {
  const isExact = (node) => `\n${node.words}\n`.includes(`\n${wanted}\n`);
  const found = nodes.filter((node) => wanted && node.fate !== "computed" && node.words.includes(wanted))
    .sort((a, b) => isExact(b) - isExact(a));
  const items = found.slice(0, MOST_FOUND).map((node) =>
    [linkTo(node), opTypeOf(node), html("br"), fateOf(node)]);
  const more = found.length > MOST_FOUND && remark(`The first ${MOST_FOUND} are shown.`);
  const none = !byId("steps").tBodies[0].rows.length && wanted && remark("No step, node or tensor matches.");
  byId("found").replaceChildren(html("div", {}, found.length
    ? section(`${counted(found.length, "node")} that no step computes`, bullets(items), more) : none));
}

// Returns functions that mark a step.
function buildList() {
  const graph = drawGraph();
  byId("graph").append(graph.drawing);
  const head = (name, width, kind = "") => html("th", { class: kind, style: { width } }, name);
  const gutter = head("", `${graph.width}px`);
  byId("steps").tHead.append(html("tr", {},
    gutter, head("#", "42px", "number"), head("Step", "auto"), head("Precision", "104px", "extra"),
    head("Layout", "104px", "least"), measured && head("Time", "68px", "number"),
    head("Floor", "74px", measured ? "number extra" : "number"), head("", "11%", "least")));

  const most = largest(steps.flatMap((step) => [step.microseconds, floorOf(step)]));
  for (const step of steps) {
    const tags = step.tags.map((tag) => html("span", { class: "tag" }, shown(tag)));
    const node = html("span", { class: "faint" }, shown(lastParts(step.main_node ?? "")));
    step.row = html("tr", { class: kindOf(step), title: shown(step.name) },
      cell(""), cell("number faint", `${step.position + 1}`),
      cell("", html("div", { class: "parts" }, html("span", {}, step.inside && "↳ ", shown(step.name)), tags, node)),
      cell("extra", precisionOf(step)), cell("least", step.layout?.replace("_", " ")),
      measured && cell("number", duration(step.microseconds)),
      cell(measured ? "number faint extra" : "number faint", duration(floorOf(step))),
      cell("least", meter(step.microseconds, floorOf(step), most)));
  }
  for (const option of byId("order").options) {
    option.disabled = !measured && ["time", "gap"].includes(option.value);
  }
  const list = listOf(steps, ORDERS, choose, (wanted) => {
    byId("graph").hidden = byId("order").value !== "run" || wanted !== "";
    gutter.style.width = byId("graph").hidden ? "12px" : `${graph.width}px`;
    showNodesFound(wanted);
  });
  return [list.mark, graph.highlight];
}

// A fragment is 12, memory-12, node-345, nodes, weights or state. Any other leads to the first step.
function show(fragment) {
  const [, kind, number] = fragment.match(/^(?:(memory|node)-)?(\d+)$/) ?? [];
  const whole = new Map([["nodes", showNodes], ["weights", showWeights], ["state", showState]]).get(fragment);
  const node = kind === "node" ? nodes[number - 1] : undefined;
  const step = whole ? undefined : node ? steps[node.steps[0]] : (kind !== "node" && steps[number - 1]) || steps[0];
  for (const mark of markers) mark(step);
  if (whole) whole();
  else if (node) showNode(node);
  else if (kind === "memory") showMemory(step);
  else showStep(step);
}

function choose(step) {
  go(`${step.position + 1}`);
}

link();
const timeline = planTimeline();
showSummary();
const markers = buildList();
let go = () => {};
if (steps.length) {
  markers.push(drawTimes(), drawMemory());
  if (timeline.overlaps) markers.push(drawTimeline());
  go = followAddress(show);
} else {
  byId("charts").hidden = true;
  showInPanel("The engine has no steps", remark(report.specialized_on ? "It is compiled at first use, and has not run." : ""));
}
