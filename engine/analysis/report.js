const PAGE = 50;
const byId = (id) => document.getElementById(id);
const titles = [...document.querySelectorAll("#runs td:first-child span")].map((s) => s.textContent);
const failures = JSON.parse(byId("data").textContent);
let haystack, matches, shown;

function rowFor([run, ...cells]) {
  const row = document.createElement("tr");
  const dot = row.insertCell().appendChild(document.createElement("i"));
  dot.className = `dot run${run % 8}`;
  dot.title = titles[run];
  for (const text of cells) row.insertCell().textContent = text;
  return row;
}

function showMore() {
  byId("failures").append(...matches.slice(shown, (shown += PAGE)).map(rowFor));
  byId("more").hidden = shown >= matches.length;
}

function search() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  if (words.length) {
    haystack ??= failures.map(([run, ...cells]) => [titles[run], ...cells].join("\n").toLowerCase());
  }
  matches = failures.filter((_, n) => words.every((word) => haystack[n].includes(word)));
  byId("count").textContent = [matches, failures].map((l) => l.length.toLocaleString("en")).join(" of ");
  byId("failures").replaceChildren();
  shown = 0;
  showMore();
}

byId("search").addEventListener("input", search);
byId("more").addEventListener("click", showMore);
search();
