// Keeps the page in step with the URL, and with its runs.

const SECONDS_BETWEEN_UPDATES = 2;
const SECTIONS = {
  best: bestSection,
  money: moneySection,
  weak: weakSection,
  bias: biasSection,
  runs: runsSection,
};

/** A snapshot, with what the page looks up in it as maps and sets. */
function indexed(snapshot) {
  const kinds = snapshot.kinds.map((kind) => new Map(kind));
  const subsets = new Set(kinds.flatMap((kind) => [...kind.keys()]).filter(Boolean));
  const standings = snapshot.overview.groups.flatMap((group) => group.conclusion.standings);
  const overview = { ...snapshot.overview, subsets, order: standings.map((each) => each.run) };
  return { ...snapshot, kinds, overview, disputed: new Set(snapshot.disputed) };
}

function notify(text) {
  document.querySelectorAll(".notice").forEach((notice) => refill(notice, text));
}

class Page {
  constructor(source) {
    this.source = source;
    this.turn = 0; // a reply that comes in a later turn than its request is dropped
    addEventListener("hashchange", () => this.attempt(this.showItems()));
    addEventListener("resize", () => this.snapshot && this.showSection("money"));
    addEventListener("keydown", ({ key, altKey }) => {
      const direction = { ArrowLeft: -1, ArrowRight: 1 }[key];
      if (direction && !altKey && $("#item").open) this.attempt(this.step(direction));
    });
    $("#filters").onsubmit = (event) => event.preventDefault();
    $("#filters").oninput = ({ target }) => this.filter(target);
    $("#previous").onclick = () => this.attempt(this.step(-1));
    $("#next").onclick = () => this.attempt(this.step(1));
    $("#close").onclick = () => $("#item").close();
    $("#item").onclose = () => $("#item").open || go({ item: "", task: "" });
  }

  /** Whatever was outdated is shown again with the next snapshot. */
  attempt(work) {
    return work.catch((error) => error instanceof Outdated || notify(error.message));
  }

  async follow() {
    await this.attempt(this.update());
    if (!this.source.isServed) return;
    const isBusy = this.snapshot?.is_reading && !$(".notice").textContent;
    setTimeout(() => this.follow(), isBusy ? 0 : 1000 * SECONDS_BETWEEN_UPDATES);
  }

  async update() {
    const snapshot = await this.source.snapshot();
    if (snapshot) this.showOverview(indexed(snapshot));
    if (snapshot || $(".notice").textContent) await this.showItems();
    notify("");
  }

  showOverview(snapshot) {
    this.snapshot = snapshot;
    const reading = snapshot.is_reading && "Still reading the results, so some show as not run…";
    const isFollowed = snapshot.is_live && this.source.isServed;
    refill($("#status"), reading || (isFollowed && "A run has not ended. This page follows it."));
    $("main").hidden = false;
    $("#suite").hidden = !snapshot.overview.suites.length;
    refill($("#suite > div"), suitesView(snapshot.overview));
    Object.keys(SECTIONS).forEach((id) => this.showSection(id));
    const link = (section) => {
      const onclick = (event) => (event.preventDefault(), goTo(section));
      return html("a", { href: "#", onclick }, section.querySelector("h2").textContent);
    };
    refill($("nav"), [...document.querySelectorAll("main > section:not([hidden])")].map(link));
    fillFilters(snapshot);
  }

  showSection(id) {
    const { overview } = this.snapshot;
    const views = overview.groups.map((group) => {
      const view = SECTIONS[id](group, overview);
      return view && [overview.groups.length > 1 && html("h3", group.title), view];
    });
    $(`#${id}`).hidden = !views.some(Boolean);
    refill($(`#${id} > div`), views);
  }

  filter({ name, value }) {
    const apply = () => go({ [name]: value, page: "" }, { replace: name === "text" });
    clearTimeout(this.typing);
    if (name === "text") this.typing = setTimeout(apply, 250);
    else go({ text: $("#filters").elements.text.value, [name]: value, page: "" });
  }

  async showItems() {
    if (!this.snapshot) return;
    const turn = ++this.turn;
    const { item, task, ...state } = currentState();
    for (const control of $("#filters").elements) {
      if (control !== document.activeElement || control.name !== "text")
        control.value = state[control.name] ?? "";
    }
    const text = state.text?.trim();
    const found = text ? await this.source.search(text) : null;
    if (turn === this.turn) await this.showList(state, found, turn);
    if (turn === this.turn) await this.showItem(item, task, turn);
    if (turn === this.turn && found && !found.is_done) this.attempt(this.showItems());
  }

  async showList(state, found, turn) {
    const { snapshot, source } = this;
    const places = matching(snapshot, state, found?.places);
    const held = places.filter((place) => source.holds(place));
    const pages = Math.ceil(held.length / PAGE);
    const page = Math.max(1, Math.min(parseInt(state.page) || 1, pages));
    const listed = await source.listed(held.slice((page - 1) * PAGE, page * PAGE));
    if (turn !== this.turn) return;
    this.held = held;
    const counts = { matches: places.length, held: held.length, total: snapshot.columns[0].length };
    const isPartial = found && snapshot.columns[0].some((_, place) => !source.holds(place));
    refill($("#count"), countText({ ...counts, isPartial, isSearching: found && !found.is_done }));
    refill($("#list"), listView(snapshot, listed, state));
    refill($("#pages"), pagesView(page, pages));
  }

  async showItem(name, task, turn) {
    const dialog = $("#item");
    if (!name) {
      dialog.close();
      if (this.opened) $(`#item-${this.place}`)?.focus();
      this.opened = null;
      return;
    }
    const isSame = this.opened?.name === name && this.opened.task === task;
    if (!isSame || this.opened.version !== this.versionOfItem()) {
      const opened = await this.source.item(name, task);
      if (turn !== this.turn) return;
      const { runs, order } = this.snapshot.overview;
      this.place = opened?.place;
      this.opened = { name, task, version: this.versionOfItem() };
      fill($("#item-name"), name);
      const missing = html("p.warning", "This item is not in the report, or its row has changed.");
      (isSame ? refill : fill)(
        $("#item > div"),
        opened ? itemView(opened.runs, runs, order) : missing,
      );
      if (!dialog.open) dialog.showModal();
      if (!isSame) dialog.scrollTop = 0;
    }
    $("#previous").ariaDisabled = this.neighbour(-1) === undefined;
    $("#next").ariaDisabled = this.neighbour(1) === undefined;
  }

  /** It changes when the open item gets a result, or the runs start or end. */
  versionOfItem() {
    return `${[this.source.edition, ...this.snapshot.columns.map((column) => column[this.place])]}`;
  }

  neighbour(direction) {
    const position = this.held.indexOf(this.place);
    return position < 0 ? undefined : this.held[position + direction];
  }

  async step(direction) {
    const place = this.neighbour(direction);
    if (place === undefined) return;
    this.place = place;
    this.turn++;
    const [listed] = await this.source.listed([place]);
    if (this.place !== place) return;
    const [item, task] = listed.address;
    const page = Math.floor(this.held.indexOf(place) / PAGE) + 1;
    go({ item, task, page: page > 1 ? page : "" }, { replace: true });
  }
}

const embedded = JSON.parse($("#data").textContent);
new Page(embedded ? new EmbeddedSource(embedded) : new ServerSource()).follow();
