// The summary, the list of steps, and what ties the parts of the page together.

const ORDERS = {
  run: (step) => -step.position,
  time: (step) => step.microseconds ?? -1,
  gap: (step) => (step.microseconds === null ? -Number.MAX_VALUE : step.microseconds - floorOf(step)),
  floor: (step) => floorOf(step) ?? -1,
};
const followers = []; // each is told of the chosen step
let visible = steps;
let chosen = null;

function showSummary() {
  const { target, architecture } = report;
  const outer = steps.filter((step) => !step.inside);
  const untimed = outer.filter((step) => step.microseconds === null).length;
  const total = duration(sum(outer.map((step) => step.microseconds)));
  document.title = `${shown(report.title)} · GlassRT`;
  byId("title").textContent = shown(report.title);
  byId("facts").append(...[
    ["Target", architecture && architecture !== target ? `${target} (${architecture})` : target],
    ["Precision", report.precision],
    ...(report.weight_precision ? [["Weight precision", report.weight_precision]] : []),
    ["Steps", `${steps.length}`],
    ["Time", !measured ? "not measured" : untimed ? `${total}, and ${untimed} untimed` : total],
    ["Floor", duration(outer.some((step) => step.floor) ? sum(outer.map(floorOf)) : null)],
    ["Arena", size(report.arena_bytes)],
    ["Weights", size(report.weight_bytes)],
  ].map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value))));

  const inputs = report.inputs.map((input) => `${shown(input.name)} [${input.opt.join(", ")}]`);
  const others = inputs.length > 4 ? ` and ${inputs.length - 4} more` : "";
  const sizes = inputs.length ? `Sizes are for ${inputs.slice(0, 4).join(", ")}${others}.` : "";
  const widened = target === "cpu" && /16/.test(report.precision)
    && " The cpu target rounds to 16 bits, but holds 32.";
  byId("notes").append(
    html("p", { id: "times-note" }, shown(report.notes.times), " ", sizes, widened),
    ...(report.extra_launches ?? []).slice(0, 3).map((why) => html("p", {}, `Extra: ${shown(why)}.`)),
    html("p", {}, report.notes.floors, ` GlassRT ${report.version}.`));
}

// Exporters name a node by its path, whose end says the most.
const lastParts = (name) => name.split("/").slice(-3).join("/");

function buildList() {
  const graph = drawGraph();
  byId("graph").append(graph.drawing);
  const head = (name, width, kind = "") => html("th", { class: kind, style: { width } }, name);
  const gutter = head("", `${graph.width}px`);
  byId("steps").tHead.append(html("tr", {},
    gutter, head("#", "42px", "number"), head("Step", "auto"), head("Precision", "94px"),
    head("Layout", "104px"), measured && head("Time", "68px", "number"),
    head("Floor", "74px", "number"), head("", "11%")));

  const most = largest(steps.flatMap((step) => [step.microseconds, floorOf(step)]));
  for (const step of steps) {
    const name = [step.inside ? "↳ " : "", shown(step.name), " "];
    const node = html("span", { class: "faint" }, shown(lastParts(step.nodes[0] ?? "")));
    step.row = html("tr", { class: kindOf(step), title: shown(step.name) },
      cell(""), cell("number faint", `${step.position + 1}`), cell("name", name, node),
      cell("", precisionOf(step)), cell("", step.layout?.replace("_", " ")),
      measured && cell("number", duration(step.microseconds)),
      cell("number faint", duration(floorOf(step))),
      cell("", meter(step.microseconds, floorOf(step), most)));
    step.row.addEventListener("click", () => choose(step));
    const names = [...step.read, ...step.written].map((tensor) => tensor.name);
    step.words = [step.name, step.tactic, precisionOf(step), ...step.nodes, ...names]
      .join("\n").toLowerCase();
  }

  const arrange = () => {
    const [wanted, order] = [byId("search").value.trim().toLowerCase(), byId("order").value];
    visible = steps.filter((step) => step.words.includes(wanted))
      .sort((a, b) => ORDERS[order](b) - ORDERS[order](a));
    byId("graph").hidden = order !== "run" || visible.length < steps.length;
    gutter.style.width = byId("graph").hidden ? "12px" : `${graph.width}px`;
    byId("steps").tBodies[0].replaceChildren(...visible.map((step) => step.row));
    byId("count").textContent = `${visible.length} of ${steps.length}`;
    byId("scroller").scrollTop = 0;
  };
  for (const option of byId("order").options) {
    option.disabled = !measured && ["time", "gap"].includes(option.value);
  }
  byId("search").addEventListener("input", arrange);
  byId("order").addEventListener("change", arrange);
  arrange();
  return graph.highlight;
}

function choose(step) {
  if (!step) return;
  chosen?.row.removeAttribute("aria-selected");
  const far = !chosen || Math.abs(chosen.position - step.position) > 1;
  chosen = step;
  step.row.setAttribute("aria-selected", true);
  const [row, list] = [step.row, byId("scroller")].map((node) => node.getBoundingClientRect());
  const hidden = row.bottom < list.top + ROW_HEIGHT || row.top > list.bottom;
  step.row.scrollIntoView({ block: far && hidden ? "center" : "nearest" });
  for (const follow of followers) follow(step);
  if (stepInAddress() !== step) location.replace(`#${step.position + 1}`);
}

const stepInAddress = () => steps[Number(location.hash.slice(1)) - 1];

function moveByKey(event) {
  const by = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!by || event.target.closest("select, #details")) return;
  event.preventDefault();
  choose(visible[Math.max(0, visible.indexOf(chosen) + by)]);
}

link();
showSummary();
followers.push(buildList());
if (steps.length) {
  followers.push(drawTimes(), drawMemory(), showDetails);
  addEventListener("hashchange", () => stepInAddress() !== chosen && choose(stepInAddress()));
  addEventListener("keydown", moveByKey);
  choose(stepInAddress() ?? steps[0]);
} else {
  const why = report.specialized_on ? "It is compiled at first use, and has not run." : "";
  byId("charts").hidden = true;
  byId("details").append(html("h2", {}, "The engine has no steps"), remark(why));
}
