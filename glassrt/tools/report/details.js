// Everything about one step.

const TOKENS = /(#.*)|\b(def|for|in|if|else|elif|while|return|import|from|as)\b|\b(tl\.(?:load|store|dot|atomic_\w+))\b/g;
const POINTS = { low: "smallest shape", opt: "typical shape", high: "largest shape" };
const PLACES = { weight: "a weight", arena: "scratch space", state: "a size that the data decides" };

const section = (title, ...content) => [html("h3", {}, title), ...content];
const remark = (text) => html("p", { class: "faint" }, text);
const bullets = (lines) => html("ul", {}, lines.map((line) => html("li", {}, shown(line))));
const cell = (kind, ...content) => html("td", { class: kind }, ...content);
const stepLink = (position) =>
  html("a", { href: `#${position + 1}` }, `${position + 1}. ${shown(steps[position].name)}`);
const listed = (nodes) => nodes.flatMap((node, i) => (i ? [", ", node] : [node]));

function facts(pairs) {
  return html("dl", {}, pairs.filter(([, value]) => value)
    .map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));
}

function overview(step) {
  const { microseconds: time, floor } = step;
  const ratio = time && floor?.microseconds >= 0.01 ? time / floor.microseconds : null;
  const holder = steps.find((other) => other.name === step.inside);
  const untimed = holder && measured ? "counted in the step that holds it" : "not measured";
  return facts([
    ["Time", time === null ? untimed
      : duration(time) + (ratio ? `, ${ratio.toFixed(1)} times its floor` : "")],
    ["Floor", floor && `${duration(floor.microseconds)}, set by ${floor.bound}`],
    ["Work", floor && [`${size(step.moved_bytes)} moved`, step.multiply_adds
      ? `, ${amount(step.multiply_adds)} multiply-adds in ${typeName(step.operand_type)}` : ""]],
    ["Layout", step.layout?.replace("_", " ")],
    ["Tactic", shown(step.tactic) + (step.grid === undefined ? "" : `; a grid of ${step.grid}`)],
    ["Plugin", step.plugin && shown(`${step.plugin.op_type}, from ${step.plugin.file}`)],
    ["Inside", holder && stepLink(holder.position)],
  ]);
}

function tensorTable(step) {
  const row = (verb, tensor, others) => html("tr", {},
    html("th", {}, verb), cell("short", `${typeName(tensor.dtype)} ${shapeOf(tensor)}`),
    cell("number", size(tensor.bytes)), cell("wide", others));
  const origin = (tensor) => {
    const writer = writerOf(tensor, step.position);
    if (writer !== undefined) return ["from ", stepLink(writer)];
    return tensor.place === "input" ? `the input "${shown(tensor.name)}"` : PLACES[tensor.place];
  };
  const readers = (tensor) => {
    const links = tensor.read_by.filter((reader) => reader !== step.position).map(stepLink);
    if (tensor.place === "output") links.unshift(`the output "${shown(tensor.name)}"`);
    return links.length ? ["to ", ...listed(links)] : PLACES[tensor.place];
  };
  return html("table", { id: "tensors" },
    step.read.map((tensor) => row("reads", tensor, origin(tensor))),
    step.written.map((tensor) => row("writes", tensor, readers(tensor))));
}

function trials(step) {
  if (!step.tried?.length) {
    if (step.kind === "numpy") return remark("The cpu target has no tactics.");
    return remark(step.kind === "kernel" ? "Nothing was timed, so the cost model chose." : "None.");
  }
  const rows = [...new Set(step.tried.map((trial) => trial.point))].flatMap((point) => {
    const tried = step.tried.filter((trial) => trial.point === point)
      .sort((a, b) => (a.sustained ?? Number.MAX_VALUE) - (b.sustained ?? Number.MAX_VALUE)
        || (a.microseconds ?? Number.MAX_VALUE) - (b.microseconds ?? Number.MAX_VALUE));
    const slowest = largest(tried.map((trial) => trial.microseconds));
    return tried.map(({ tactic, microseconds, sustained, failure }, rank) =>
      html("tr", { class: rank === 0 && microseconds !== null ? "winner" : "" },
        html("th", {}, rank ? "" : POINTS[point] ?? shown(point)),
        cell("", shown(tactic) + (sustained ? ` (${duration(sustained)} sustained)` : "")),
        microseconds === null
          ? html("td", { colspan: 2, class: failure ? "bad" : "faint" }, failure ?? "not timed")
          : [cell("number", duration(microseconds)), cell("", meter(microseconds, null, slowest))]));
  });
  return html("table", { id: "trials" }, rows);
}

function highlighted(source) {
  const parts = [];
  let done = 0;
  for (const match of source.matchAll(TOKENS)) {
    const kind = match[1] ? "comment" : match[2] ? "keyword" : "access";
    parts.push(source.slice(done, match.index), html("span", { class: kind }, match[0]));
    done = match.index + match[0].length;
  }
  return [...parts, source.slice(done)];
}

function sources(step) {
  if (!step.variants?.length) {
    const hint = "The cpu target has no kernels. To see a GPU's without one, add --target sm_90.";
    return remark(step.kind === "numpy" ? hint : "It has no kernel of its own.");
  }
  const [about, code] = [remark(""), html("pre", { id: "source" })];
  const choice = html("select", { id: "variant", "aria-label": "Variant" },
    step.variants.map((variant) => html("option", {}, shown(variant.tactic))));
  const show = () => {
    const variant = step.variants[choice.selectedIndex];
    const kernel = report.kernels[variant.kernel];
    const guard = variant.guard.length ? ` Used if ${shown(variant.guard.join(" and "))}.` : "";
    about.textContent = `${kernel.warps} warps, ${size(kernel.shared_bytes)} of shared memory.${guard}`;
    code.replaceChildren(...highlighted(kernel.source));
  };
  choice.selectedIndex = Math.max(0, step.variants.findIndex((v) => v.kernel === step.kernel));
  choice.hidden = step.variants.length === 1;
  choice.addEventListener("change", show);
  show();
  return [choice, about, code];
}

function showDetails(step) {
  const stopped = step.fusion_stopped ?? [];
  let nothing = "Each step that reads its results also needs those of a later step.";
  if (!step.fusion_stopped) nothing = "Nothing fuses with a step of this kind.";
  else if (!step.feeds.size) nothing = "No later step reads its results.";
  byId("details").replaceChildren(html("div", {},
    html("h2", {}, `${step.position + 1}. ${shown(step.name)}`),
    overview(step),
    section("Tensors", tensorTable(step)),
    section("Why fusion stopped", stopped.length ? bullets(stopped) : remark(nothing)),
    section("Tactics tried", trials(step)),
    section("ONNX nodes", step.nodes.length ? bullets(step.nodes) : remark("It only moves data.")),
    section("Kernel source", sources(step))));
  byId("details").scrollTop = 0;
}
