// What the panel shows besides a step: a node, the tensors alive at a step, the weights, the state.

const bySize = (a, b) => b.bytes - a.bytes;
const totalBytes = (some) => sum(some.map((tensor) => tensor.bytes));

function fateOf(node) {
  const weights = node.weights.map((position) => tensors[position]);
  const folded = weights.length > 0 && ["It is folded into ", listed(weights.slice(0, 4).map((tensor) =>
    `${weightLabel(tensor)} (${typeAndShape(tensor)})`)), weights.length > 4 && ", and others", ". "];
  if (node.fate === "computed") return ["It is computed by ", stepLinks(node.steps), ". ", folded];
  const lead = folded ? "That is read by " : node.same_as ? "See " : "What it leads to is in ";
  return [folded || `${shown(node.why ?? "")} `, node.near.length > 0 && [lead, stepLinks(node.near), "."]];
}

function showNode(node) {
  showInPanel(shown(node.name),
    html("p", { id: "fate" }, fateOf(node)),
    facts([
      ["Operator", shown(node.op_type)],
      ["Outputs", quoted(node.outputs)],
      ["Reads", node.sources.length && `${quoted(node.sources)}, of the model's inputs and weights`],
      ["Same as", node.same_as && nodeLink(node.same_as)],
    ]));
}

function showNodes() {
  const titles = { computed: "Steps compute them.", folded: "They are folded into weights." };
  const groups = new Map();
  for (const node of nodes) {
    const title = titles[node.fate] ?? (node.same_as ? "Another node has the same result." : node.why);
    if (!groups.has(title)) groups.set(title, []);
    groups.get(title).push(node);
  }
  const old = nodes.some((node) => !node.op_type);
  showInPanel(`What became of ${counted(nodes.length, "ONNX node")}`,
    old && remark("This engine file knows only the nodes that steps compute; build it again."),
    [...groups].sort(([, a], [, b]) => b.length - a.length).map(([title, own]) =>
      html("details", {}, html("summary", {}, html("b", {}, `${own.length}`), ` ${shown(title ?? "")}`),
        bullets(own.map(linkTo)))));
}

function tensorRows(id, some, describe) {
  const most = largest(some.map((tensor) => tensor.bytes));
  return html("table", { id, class: "spaced" }, some.toSorted(bySize).map((tensor) => html("tr", {},
    cell("number", size(tensor.bytes)), cell("extra", meter(tensor.bytes, null, most)),
    cell("shape", typeAndShape(tensor)), cell("wide", describe(tensor)))));
}

function showMemory(step) {
  const alive = tensors.filter((tensor) => isAlive(tensor, step));
  const isPeak = step.liveBytes === largest(steps.map((other) => other.liveBytes));
  const apart = (place) => totalBytes(tensors.filter((tensor) => tensor.place === place));
  const life = (tensor) => {
    const [first, last] = tensor.alive.map((position) => html("a", { href: `#${position + 1}` }, `${position + 1}`));
    return [tensorLabel(tensor), html("span", { class: "faint" }, "; steps ", first, " to ", last)];
  };
  showInPanel(`${size(step.liveBytes)} in use${isPeak ? ", the peak" : ""}`,
    html("p", {}, `The arena holds ${counted(alive.length, "tensor")} during `, stepLink(step.position), "."),
    tensorRows("alive", alive, life),
    section("Outside the arena, all the time", facts([
      ["Inputs", size(apart("input"))], ["Outputs", size(apart("output"))],
      ["Weights", size(report.weight_bytes)], ["State", state.length && size(totalBytes(state))],
    ])));
}

function showWeights() {
  const weights = tensors.filter((tensor) => tensor.place === "weight");
  const packed = weights.filter((tensor) => tensor.packing);
  const readers = (tensor) => tensor.read_by.length > 0 && ["; read by ",
    stepLinks(tensor.read_by.slice(0, 3)), tensor.read_by.length > 3 && ` and ${tensor.read_by.length - 3} more`];
  showInPanel(`${size(report.weight_bytes)} of weights`,
    packed.length > 0 && html("p", {}, `${size(totalBytes(packed))} of them are packed. Kernels read those as ` +
      "words, and unpack them in registers."),
    tensorRows("weight-table", weights, (tensor) => [weightLabel(tensor), readers(tensor)]));
}

function showState() {
  const writers = new Map(tensors.filter((tensor) => tensor.place === "kept")
    .map((tensor) => [tensor.name, tensor.written_by]));
  const describe = ({ input, output, axis, in_place }) => [
    `${quoted([input])} becomes ${quoted([output])}. `,
    axis !== null && `It grows along axis ${axis}. `,
    in_place ? "Only its new part is written" : "Each run copies it whole",
    writers.get(input)?.length > 0 && [", by ", stepLinks(writers.get(input))], "."];
  showInPanel(`${size(totalBytes(state))} of state`,
    html("p", {}, "Each context keeps these tensors from one run to the next. The sizes include their room."),
    tensorRows("state-table", state, describe));
}
