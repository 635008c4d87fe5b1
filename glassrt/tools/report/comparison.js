// Two engines side by side. A row holds the steps of each that compute the same ONNX nodes.

const { engines, rows, basis } = report;
const LETTERS = ["A", "B"];
const ORDERS = {
  slower: (row) => row.difference,
  faster: (row) => -row.difference,
  run: (row) => -row.position,
};

const signed = (time) => (time ? `${time > 0 ? "+" : "−"}${duration(Math.abs(time))}` : "0");
const stepsOf = (row, side) => row.steps[side].map((position) => engines[side].steps[position]);
const total = (engine, of) => sum(engine.steps.filter((step) => !step.inside).map(of));

function timeOf(engine) {
  if (engine.steps.every((step) => step.microseconds === null)) return "not measured";
  return duration(engine.run_microseconds ?? total(engine, (step) => step.microseconds));
}

function showSummary() {
  const title = engines.map((engine) => shown(engine.title)).join(" against ");
  document.title = `${title} · GlassRT`;
  byId("title").textContent = title;
  const resized = engines[0].inputs.filter((input) =>
    engines[1].inputs.some((other) => other.name === input.name && other.opt.join() !== input.opt.join()));
  const sizesOf = (engine) => engine.inputs.filter((input) => resized.some(({ name }) => name === input.name))
    .map((input) => `${shown(input.name)} [${input.opt.join(", ")}]`);
  const columns = {
    Target: targetOf,
    Precision: (engine) => engine.precision + (engine.weight_precision ? `, ${engine.weight_precision} weights` : ""),
    Steps: (engine) => `${engine.steps.length}`,
    Time: timeOf,
    Floor: (engine) => duration(total(engine, floorOf)),
    Arena: (engine) => size(engine.arena_bytes),
    Weights: (engine) => size(engine.weight_bytes),
  };
  const differs = (of) => of(engines[0]) !== of(engines[1]);
  byId("engines").append(heads("", ...engines.map((engine, side) => `${LETTERS[side]}: ${shown(engine.title)}`)),
    ...Object.entries(columns).map(([name, of]) => html("tr", { class: differs(of) ? "differs" : "" },
      html("th", {}, name), engines.map((engine) => cell("", of(engine))))));

  const causes = new Map();
  for (const row of rows) {
    const cause = row.differs.join(", ") || "nothing";
    causes.set(cause, [...causes.get(cause) ?? [], row.difference]);
  }
  const largestFirst = [...causes].sort(([, a], [, b]) => Math.abs(sum(b)) - Math.abs(sum(a)));
  byId("summary").append(html("table", { id: "causes" }, heads("What differs", "Rows", `A − B, in ${basis}`),
    largestFirst.slice(0, 7).map(([cause, own]) =>
      html("tr", {}, cell("", cause), cell("", `${own.length}`), cell("", signed(sum(own)))))));

  const warnings = [
    basis === "floor" && "At least one engine has no times, so the rows compare floors.",
    resized.length > 0 && "The sizes differ. " +
      engines.map((engine, side) => `${LETTERS[side]} has ${sizesOf(engine).slice(0, 4).join(", ")}.`).join(" "),
    rows.length > 0 && rows.every((row) => !row.steps[0].length || !row.steps[1].length)
      && "The two have no node's name in common.",
  ].filter(Boolean);
  byId("summary").append(html("div", { id: "warnings" }, warnings.map((text) => html("p", { class: "bad" }, text))));
  byId("notes").append(...engines.map((engine, side) => html("p", {}, `${LETTERS[side]}: ${shown(engine.notes.times)}`)),
    html("p", {}, `Steps that run side by side can make a run shorter than its rows. GlassRT ${engines[0].version}.`));
}

function buildList() {
  const head = (name, width, kind = "") => html("th", { class: kind, style: { width } }, name);
  byId("steps").tHead.append(html("tr", {}, head("ONNX nodes", "auto"), head("What differs", "22%", "extra"),
    head("A", "72px", "number"), head("B", "72px", "number"), head("A − B", "80px", "number"), head("", "14%", "least")));
  const most = largest(rows.map((row) => Math.abs(row.difference)));
  rows.forEach((row, position) => {
    const all = [...stepsOf(row, 0), ...stepsOf(row, 1)];
    const isInside = all.every((step) => step.inside);
    const more = row.nodes.length > 1 && html("span", { class: "faint" }, ` +${row.nodes.length - 1}`);
    const share = Math.abs(row.difference) / (2 * most || 1);
    const bar = html("div", {
      class: `bar ${row.difference > 0 ? "slower" : "faster"}`,
      style: { width: percent(share), marginLeft: percent(row.difference > 0 ? 0.5 : 0.5 - share) },
    });
    const cost = (side) => (row.steps[side].length && !isInside ? duration(row.microseconds[side]) : "–");
    Object.assign(row, {
      position,
      words: [...row.nodes, ...row.differs, ...all.flatMap((step) => [step.name, step.tactic])].join("\n").toLowerCase(),
      row: html("tr", { title: shown(row.name) }, cell("name", isInside && "↳ ", shown(lastParts(row.name)), more), cell("extra", row.differs.join(", ")),
        cell("number", cost(0)), cell("number", cost(1)), cell("number", signed(row.difference)),
        cell("least", html("div", { class: "meter" }, bar))),
    });
  });
  return listOf(rows, ORDERS, (row) => go(`${row.position + 1}`));
}

function sideOf(row, side) {
  const describe = (step, index) => [
    html("h4", {}, `${row.steps[side][index] + 1}. ${shown(step.name)}`),
    facts([
      ["Time", step.microseconds === null ? "not measured" : duration(step.microseconds)],
      ["Floor", floorText(step)],
      ["Precision", precisionOf(step)],
      ["Layout", step.layout?.replace("_", " ")],
      ["Tactic", shown(step.tactic)],
      ["Writes", step.outputs.map(shapeOf).join(", ")],
      ["Nodes", row.differs.includes("fusion") && step.nodes.map((name) => shown(lastParts(name))).join(", ")],
      ["Not fused", (step.fusion_stopped ?? []).map(shown).join("; ")],
    ])];
  const own = stepsOf(row, side);
  return html("div", { id: `side-${LETTERS[side]}` }, section(`${LETTERS[side]}: ${shown(engines[side].title)}`,
    own.length ? own.map(describe) : remark("No step computes these nodes.")));
}

function show(fragment) {
  const row = rows[Number(fragment) - 1] ?? opening;
  list.mark(row);
  showInPanel(shown(row.name),
    html("p", {}, `A − B is ${signed(row.difference)}, in ${basis}. `,
      row.differs.length ? `What differs: ${row.differs.join(", ")}.` : "The steps are alike."),
    html("div", { class: "sides" }, sideOf(row, 0), sideOf(row, 1)),
    section("ONNX nodes", row.nodes.length ? bullets(row.nodes.map(shown)) : remark("None.")));
}

showSummary();
const list = buildList();
const opening = list.first();
const go = rows.length ? followAddress(show) : showInPanel("Neither engine has steps");
