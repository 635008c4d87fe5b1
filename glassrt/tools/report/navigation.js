// The address says what the panel shows, so Back, Forward and links all work. Keys move in the list.

const ROW_HEIGHT = 24;

// `show` gets the address's fragment. Returns a function that goes to another.
function followAddress(show) {
  let current = null;
  const visit = (fragment) => {
    if (fragment !== current) show(current = fragment);
  };
  const inAddress = () => location.hash.slice(1);
  // A browser ignores a page that changes its address many times a second, as a held key would.
  let isHeld = false;
  addEventListener("keydown", (event) => { isHeld = event.repeat; }, true);
  addEventListener("keyup", () => {
    if (isHeld && current !== inAddress()) history.replaceState(null, "", `#${current}`);
    isHeld = false;
  });
  addEventListener("hashchange", () => visit(inAddress()));
  // A narrow window has the panel below the list, so a link has to bring it into view.
  addEventListener("click", (event) => {
    const link = event.target.closest("a[href^='#']");
    if (link && !event.ctrlKey && !event.metaKey && !event.shiftKey) revealPanel();
  });
  visit(inAddress());
  return (fragment) => {
    if (!isHeld && fragment !== inAddress()) history.pushState(null, "", `#${fragment}`);
    visit(fragment);
  };
}

function isPanelOutOfSight() {
  const { top } = byId("details").getBoundingClientRect();
  return top < 0 || top > innerHeight - 120;
}

function revealPanel() {
  if (isPanelOutOfSight()) byId("details").scrollIntoView();
  byId("details").focus({ preventScroll: true });
}

// Where a key leads from a position in a row or a column of `count`. Undefined for other keys.
function movedByKey(event, position, count, [back, on]) {
  if (event.altKey || event.ctrlKey || event.metaKey) return undefined;
  const by = { [back]: -1, [on]: 1, PageUp: -10, PageDown: 10, Home: -count, End: count }[event.key];
  if (!by || !count) return undefined;
  event.preventDefault();
  return Math.max(0, Math.min(count - 1, position + by));
}

// The list of a page. Each item has a `row`, the `words` to find it by, and its `position`.
// `orders` rank the items, and `arranged` is told of each new search or order.
function listOf(items, orders, choose, arranged = () => {}) {
  const [search, scroller] = [byId("search"), byId("scroller")];
  let visible = items;
  let chosen = null;
  const arrange = () => {
    const [wanted, rank] = [search.value.trim().toLowerCase(), orders[byId("order").value]];
    visible = items.filter((item) => item.words.includes(wanted)).sort((a, b) => rank(b) - rank(a));
    byId("steps").tBodies[0].replaceChildren(...visible.map((item) => item.row));
    byId("count").textContent = `${visible.length} of ${items.length}`;
    scroller.scrollTop = 0;
    arranged(wanted);
  };
  for (const item of items) {
    item.row.id = `row-${item.position}`;
    item.row.addEventListener("click", () => {
      choose(item);
      if (isPanelOutOfSight()) revealPanel();
    });
  }
  search.addEventListener("input", arrange);
  byId("order").addEventListener("change", arrange);
  addEventListener("keydown", (event) => {
    const isTyping = event.target === search;
    if (event.key === "/" && !isTyping) {
      event.preventDefault();
      search.select();
    } else if (event.key === "Escape" && event.target.closest("#details")) {
      byId("steps").focus();
    } else if (event.key === "Enter" && (isTyping || event.target === byId("steps"))) {
      if (visible.length && !visible.includes(chosen)) choose(visible[0]);
      if (visible.length) revealPanel();
      else scroller.querySelector("a")?.click();
    } else if (isTyping ? event.key.startsWith("Arrow") : event.target.matches("body, #steps, #scroller")) {
      const to = movedByKey(event, visible.indexOf(chosen), visible.length, ["ArrowUp", "ArrowDown"]);
      if (to !== undefined) choose(visible[to]);
    }
  });
  arrange();

  // Marks an item, or none, and scrolls the list but not the window.
  const mark = (item) => {
    chosen?.row.removeAttribute("aria-selected");
    chosen = item;
    if (!item) return byId("steps").removeAttribute("aria-activedescendant");
    if (!visible.includes(item)) {
      search.value = "";
      arrange();
    }
    item.row.setAttribute("aria-selected", true);
    byId("steps").setAttribute("aria-activedescendant", item.row.id);
    const highest = item.row.offsetTop - ROW_HEIGHT;
    const lowest = item.row.offsetTop + ROW_HEIGHT - scroller.clientHeight;
    const nearest = Math.max(lowest, Math.min(highest, scroller.scrollTop));
    const isFar = Math.abs(nearest - scroller.scrollTop) > 2 * ROW_HEIGHT;
    scroller.scrollTop = isFar ? (highest + lowest) / 2 : nearest;
  };
  return { mark, first: () => visible[0] };
}
