// The engine's steps, tensors and nodes, linked to each other.

const { steps, tensors = [], nodes = [], state = [] } = report;
const measured = steps.some((step) => step.microseconds !== null);
const stepNamed = new Map(steps.map((step) => [step.name, step]));
const nodeNamed = new Map(nodes.toReversed().map((node) => [node.name, node]));
const LANGUAGES = { triton: "Triton", cuda: "CUDA C++", ptx: "PTX" };

// The last step before `reader` that wrote the tensor. A loop's state has several writers.
const writerOf = (tensor, reader) => tensor.written_by.findLast((writer) => writer < reader);
const isAlive = (tensor, step) => tensor.alive?.[0] <= step.position && step.position <= tensor.alive[1];
const languageOf = (kernel) => LANGUAGES[kernel.language] ?? kernel.language;
const runnerOf = (launch) => launch.call ?? languageOf(report.kernels[launch.kernel]);
const lowered = (words) => words.join("\n").toLowerCase();

// How many launches are in each language, or are calls of libraries; the commonest first.
function launchCounts() {
  const counts = new Map();
  for (const launch of steps.flatMap((step) => step.launches ?? [])) {
    const kind = launch.call ? "library" : runnerOf(launch);
    counts.set(kind, (counts.get(kind) ?? 0) + 1);
  }
  return [...counts].sort(([, a], [, b]) => b - a);
}

// What sets a step apart from a kernel in the usual language, on plain tensors.
function tagsOf(step, usual) {
  const runners = (step.launches ?? []).map((launch) =>
    launch.call ? (step.plugin ? "host call" : launch.call.split(" ")[0]) : runnerOf(launch));
  const packed = step.read.filter((tensor) => tensor.packing?.endsWith(" codes"));
  return [...new Set([
    step.plugin && "plugin",
    step.launches?.length === 0 && "no launch",
    ...runners.filter((name) => name !== usual),
    ...packed.map((tensor) => `packed ${tensor.packing.split(" ")[0]}`),
    [...step.read, ...step.written].some((tensor) => tensor.place === "kept") && "state",
  ])].filter(Boolean);
}

function link() {
  nodes.forEach((node, position) => {
    Object.assign(node, { position, words: lowered([node.name, node.op_type, ...node.outputs, ...node.sources]) });
  });
  steps.forEach((step, position) => {
    Object.assign(step, { position, read: [], written: [], feeds: new Set(), liveBytes: 0 });
  });
  for (const tensor of tensors) {
    for (const writer of tensor.written_by) steps[writer].written.push(tensor);
    for (const reader of tensor.read_by) {
      steps[reader].read.push(tensor);
      if (tensor.place !== "state") steps[writerOf(tensor, reader)]?.feeds.add(reader);
    }
    const [first, last] = tensor.alive ?? [0, -1];
    for (let position = first; position <= last; position++) steps[position].liveBytes += tensor.bytes;
  }
  const usual = launchCounts()[0]?.[0];
  for (const step of steps) {
    step.tags = tagsOf(step, usual);
    step.words = lowered([step.name, step.tactic, precisionOf(step), ...step.tags, ...(step.launches ?? []).map(runnerOf),
      ...step.nodes.map((name) => nodeNamed.get(name)?.words ?? name),
      ...[...step.read, ...step.written].flatMap((tensor) => [tensor.name, ...tensor.sources ?? []])]);
  }
}

const stepLink = (position) =>
  html("a", { href: `#${position + 1}` }, `${position + 1}. ${shown(steps[position].name)}`);
const stepLinks = (positions) => listed(positions.map(stepLink));
const linkTo = (node) => html("a", { href: `#node-${node.position + 1}` }, shown(node.name));
const nodeLink = (name) => (nodeNamed.has(name) ? linkTo(nodeNamed.get(name)) : shown(name));
const opTypeOf = (node) => node && !node.name.includes(node.op_type)
  && html("span", { class: "faint" }, ` ${shown(node.op_type)}`);
const quoted = (names) => names.map((name) => `"${shown(name)}"`).join(", ");
const typeAndShape = (tensor) => `${typeName(tensor.dtype)} ${shapeOf(tensor)}`;

function weightLabel({ packing, sources = [] }) {
  const what = packing ? `the ${packing} of a packed weight` : "a weight";
  const more = sources.length > 3 ? ` and ${sources.length - 3} more` : "";
  return sources.length ? `${what}, from ${quoted(sources.slice(0, 3))}${more}` : what;
}

// What a tensor is, in the model's terms.
function tensorLabel(tensor) {
  if (tensor.place === "weight") return weightLabel(tensor);
  if (tensor.place === "kept") return `the state ${quoted([tensor.name])}`;
  if (tensor.place === "state") return "a size that the data decides";
  if (tensor.place !== "arena") return `the ${tensor.place} ${quoted([tensor.name])}`;
  return tensor.node ? ["from the node ", nodeLink(tensor.node)] : tensor.scratch ? "scratch space" : "an intermediate value";
}
