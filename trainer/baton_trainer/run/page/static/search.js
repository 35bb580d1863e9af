// Searches the chosen run's questions and responses, from the newest step down.

const HITS_A_PAGE = 50;
let currentSearch = null;

function hitRow(place, { step, group, sample, reward, excerpt }) {
  const link = placeLink({ run: place.run, kind: place.kind, step, group, sample }, `step ${step}, group ${group}`);
  return make("tr", {}, ...[link, `reward ${figure(reward)}`, excerpt].map((cell) => make("td", {}, cell)));
}

function describeSearch({ count, before }) {
  const listed = byId("hits").rows.length;
  const extent = before === null ? (source.isLive ? "in all steps" : "in this file's groups") : `down to step ${before}`;
  return `Found in ${figure(count)} samples ${extent}` + (listed < count ? `, of which ${listed} are listed.` : ".");
}

async function searchFurther() {
  const search = currentSearch;
  const enough = byId("hits").rows.length + HITS_A_PAGE;
  byId("more").hidden = true;
  try {
    do {
      const found = await source.search(search.place, search.text, search.before);
      if (search !== currentSearch) return;
      search.before = found.before;
      search.count += found.count;
      byId("hits").append(...found.hits.map((hit) => hitRow(search.place, hit)));
      byId("found").textContent = describeSearch(search);
    } while (search.before !== null && byId("hits").rows.length < enough);
    byId("more").hidden = search.before === null;
  } catch (error) {
    byId("found").textContent = visible(error.message);
  }
}

byId("more").addEventListener("click", searchFurther);
byId("query").addEventListener("submit", (event) => {
  event.preventDefault();
  currentSearch = { place: chosenPlace(), text: byId("words").value, before: null, count: 0 };
  byId("hits").replaceChildren();
  byId("found").textContent = "Searching.";
  searchFurther();
});
