// The two sources of the page's data. A place is an item's index in the latest snapshot's columns.

const folded = (text) => text.normalize("NFC").toLowerCase();

/** A single file has every item's outcome, but the texts of only some. */
class EmbeddedSource {
  constructor({ snapshot, items, texts }) {
    this.snapshot = async () => snapshot;
    this.items = items;
    this.texts = texts;
  }

  holds(place) {
    return place in this.items;
  }

  async listed(places) {
    return places.map((place) => this.unpacked(this.items[place].listed));
  }

  async item(name, task = "") {
    const isMeant = ([ownName, ownTask]) => ownName === name && ownTask.startsWith(task);
    const [place] = this.placesWhere((item) => isMeant(this.unpacked(item.address)));
    return place === undefined ? null : this.unpacked(this.items[place].opened);
  }

  async search(text) {
    this.foldedTexts ??= this.texts.map(folded);
    const wanted = folded(text);
    const hasText = this.foldedTexts.map((line) => line.includes(wanted));
    const named = this.placesWhere((item) => this.unpacked(item.ids).includes(text));
    const showing = this.placesWhere((item) => item.shown.some((line) => hasText[line]));
    return { places: [...new Set([...named, ...showing])], is_done: true };
  }

  placesWhere(test) {
    return Object.keys(this.items)
      .filter((place) => test(this.items[place]))
      .map(Number);
  }

  unpacked(value) {
    if (Array.isArray(value)) return value.map((each) => this.unpacked(each));
    if (!(value instanceof Object)) return value;
    if (value.lines) return value.lines.map((number) => this.texts[number]).join("\n");
    return Object.fromEntries(Object.entries(value).map(([k, v]) => [k, this.unpacked(v)]));
  }
}

/** The runs have changed since the last snapshot, so its places mean nothing to the server. */
class Outdated extends Error {}

class ServerSource {
  isServed = true;
  edition = 0;
  progress = 0;

  holds = () => true;
  item = (name, task = "") => this.ask("item", Object.entries({ name, task }));
  search = (text) => this.ask("search", [["text", text]]);
  listed = (places) =>
    this.ask(
      "listed",
      places.map((place) => ["place", place]),
    );

  /** Gives nothing if the last one still holds. */
  async snapshot() {
    const news = await this.ask("snapshot", [["progress", this.progress]]);
    if (news) [this.edition, this.progress] = [news.edition, news.progress];
    return news?.snapshot;
  }

  async ask(question, query) {
    const parameters = new URLSearchParams([["edition", this.edition], ...query]);
    const response = await fetch(`${question}?${parameters}`).catch(() => null);
    // Another server on the same port has another secret.
    if (!response || response.status === 403)
      throw new Error("The server has stopped. Start engine view again, and open its new address.");
    if (response.status === 205) throw new Outdated();
    if (!response.ok) throw new Error(await response.text());
    return response.json();
  }
}
