// Everything about one step.

const TOKENS = {
  triton: /(#.*)|\b(def|for|in|if|else|elif|while|return|import|from|as)\b|\b(tl\.(?:load|store|dot|atomic_\w+))\b/g,
  cuda: /(\/\/.*)|(#\w+|\b(?:for|if|else|while|return|const|constexpr|struct|template|void|extern|__\w+__)\b)|\b(asm|__syncthreads|atomic\w+)\b/g,
  ptx: /(\/\/.*)|(\.(?:entry|param|reg|visible)\b)|\b((?:ld|st|atom|mma|wgmma)\.[\w.]+)/g,
};
const POINTS = { low: "smallest shape", opt: "typical shape", high: "largest shape" };

function launchesOf(step) {
  if (!step.launches) return null;
  if (!step.launches.length) return "Nothing at these sizes, since the steps that read it do its work.";
  return listed(step.launches.map((launch) => shown(launch.call ? `a call of ${launch.call}`
    : `the ${runnerOf(launch)} kernel ${report.kernels[launch.kernel].name}`)));
}

function overview(step) {
  const { microseconds: time, floor } = step;
  const ratio = time && floor?.microseconds >= 0.01 && step.kind !== "loop" && time / floor.microseconds;
  const holder = stepNamed.get(step.inside);
  const untimed = holder && measured ? "counted in the step that holds it" : "not measured";
  const awaited = (step.waits ?? []).map((name) => stepNamed.get(name).position);
  return facts([
    ["Time", time === null ? untimed
      : duration(time) + (ratio ? `, ${ratio.toFixed(1)} times its floor` : "")],
    ["Floor", floorText(step)],
    ["Work", step.moved_bytes && [`${size(step.moved_bytes)} moved`, step.multiply_adds
      ? `, ${amount(step.multiply_adds)} multiply-adds in ${typeName(step.operand_type)}` : ""]],
    ["Precision", precisionOf(step)],
    ["Layout", step.layout?.replace("_", " ")],
    ["Tactic", shown(step.tactic) + (step.grid ? `; a grid of ${step.grid}` : "")],
    ["Runs", launchesOf(step)],
    ["Plugin", step.plugin && shown(`${step.plugin.op_type}, from ${step.plugin.file}`)],
    ["Inside", holder && [stepLink(holder.position), step.branch && `, in its ${step.branch} branch`]],
    ["Waits for", timeline.overlaps && stepLinks(awaited)],
    ["Beside", stepLinks(timeline.beside(step).map((other) => other.position))],
    ["Memory", html("a", { href: `#memory-${step.position + 1}` }, `${size(step.liveBytes)} in use`)],
  ]);
}

function tensorTable(step) {
  const row = (verb, tensor, others) => html("tr", {},
    html("th", {}, verb), cell("shape", typeAndShape(tensor)),
    cell("number", size(tensor.bytes)), cell("wide", others));
  const origin = (tensor) => {
    const writer = writerOf(tensor, step.position);
    if (writer === undefined) return tensorLabel(tensor);
    return [tensor.place === "kept" && `${tensorLabel(tensor)}, `, "from ", stepLink(writer)];
  };
  const readers = (tensor) => {
    const links = tensor.read_by.filter((reader) => reader !== step.position).map(stepLink);
    if (["output", "kept"].includes(tensor.place)) links.unshift(tensorLabel(tensor));
    if (links.length) return ["to ", ...listed(links)];
    return tensor.place === "arena" && !tensor.scratch ? "for its own use" : tensorLabel(tensor);
  };
  return html("table", { id: "tensors", class: "stacks" },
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
        html("th", { class: "point" }, rank ? "" : POINTS[point] ?? shown(point)),
        cell("", shown(tactic) + (sustained ? ` (${duration(sustained)} sustained)` : "")),
        microseconds === null
          ? html("td", { colspan: 2, class: failure ? "bad" : "faint" }, failure ?? "not timed")
          : [cell("number", duration(microseconds)), cell("extra", meter(microseconds, null, slowest))]));
  });
  return html("table", { id: "trials" }, rows);
}

function highlighted({ source, language }) {
  const parts = [];
  let done = 0;
  for (const match of source.matchAll(TOKENS[language in LANGUAGES ? language : "triton"])) {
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
  const [about, code] = [remark(""), html("pre", { id: "source", tabindex: 0 })];
  const choice = html("select", { id: "variant", "aria-label": "Variant" },
    step.variants.map((variant) => html("option", {}, shown(variant.tactic))));
  const show = () => {
    const variant = step.variants[choice.selectedIndex];
    const kernel = report.kernels[variant.kernel];
    const guard = variant.guard.length ? ` Used if ${shown(variant.guard.join(" and "))}.` : "";
    const idle = step.launches?.every((launch) => launch.kernel !== variant.kernel);
    about.textContent = `${languageOf(kernel)}, ${counted(kernel.warps, "warp")}, ` +
      `${size(kernel.shared_bytes)} of shared memory.${guard}${idle ? " It does not run at these sizes." : ""}`;
    code.replaceChildren(html("code", {}, highlighted(kernel)));
  };
  choice.selectedIndex = Math.max(0, step.variants.findIndex((v) => v.kernel === step.kernel));
  choice.hidden = step.variants.length === 1;
  choice.addEventListener("change", show);
  show();
  return [choice, about, code];
}

function showStep(step) {
  const stopped = step.fusion_stopped ?? [];
  let nothing = "Each step that reads its results also needs those of a later step.";
  if (!step.fusion_stopped) nothing = "Nothing fuses with a step of this kind.";
  else if (!step.feeds.size) nothing = "No later step reads its results.";
  const own = step.nodes.map((name) => [nodeLink(name), opTypeOf(nodeNamed.get(name))]);
  showInPanel(`${step.position + 1}. ${shown(step.name)}`,
    overview(step),
    section("Tensors", tensorTable(step)),
    section("Why fusion stopped", stopped.length ? bullets(stopped.map(shown)) : remark(nothing)),
    section("Tactics tried", trials(step)),
    section("ONNX nodes", own.length ? bullets(own) : remark("It only moves data, or keeps count.")),
    section("Kernel source", sources(step)));
}
