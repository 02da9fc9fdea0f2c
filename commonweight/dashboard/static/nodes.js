import { address, api, badge, card, facts, fill, h, link, nodeLink, note, table, tableRow } from "./dom.js";
import { compact, counted, figure, whole } from "./format.js";

const ROWS = 100;
const STANDINGS = ["banned", "suspect", "probation", "established"];
const wasted = ({ outcomes }) => outcomes.rejected + outcomes.doubtful + outcomes.late + outcomes.lost;

// A column sorts by `rank`, the highest first.
const COLUMNS = [
  { title: "Node", cell: (node) => [h(`i.dot.${node.present ? "accepted" : "empty"}`, { title: node.present ? "present" : "away" }), nodeLink(node.id, node.name)], rank: (node) => node.present },
  { title: "Standing", cell: (node) => [badge(node.standing), node.trusted && badge("trusted")], rank: (node) => -STANDINGS.indexOf(node.standing) },
  { title: "Engine", kind: "extra", cell: (node) => h("bdi.name", node.engine) },
  { title: "Policy", kind: "number extra", cell: (node) => node.step != null && whole(node.step), rank: (node) => node.step ?? -1 },
  { title: "Tokens/s", kind: "number", cell: (node) => node.tokens_per_second != null && compact(node.tokens_per_second), rank: (node) => node.tokens_per_second ?? -1 },
  { title: "Credit", kind: "number", cell: (node) => whole(node.credit), rank: (node) => node.credit },
  { title: "Accepted", kind: "number extra", cell: (node) => whole(node.outcomes.accepted), rank: (node) => node.outcomes.accepted },
  { title: "Wasted", kind: "number extra", cell: (node) => whole(wasted(node)), rank: wasted },
  { title: "Suspicion", kind: "number extra", cell: (node) => node.suspicion.toFixed(1), rank: (node) => node.suspicion },
  { title: "Selection", kind: "number extra", cell: (node) => node.selection.toFixed(1), rank: (node) => node.selection },
];

export function nodesPage({ find = "" }) {
  let nodes, order = COLUMNS.find((column) => column.title === "Credit"), direction = 1, limit = ROWS;
  const [body, below, detail] = [h("tbody"), h("div.below"), h("div.stack")];
  const box = h("input", { type: "search", value: find, placeholder: "Name, id, engine or standing", ariaLabel: "Find nodes", oninput });
  const more = h("button", { hidden: true, onclick: () => ((limit += 4 * ROWS), show()) }, "Show more");
  const headed = COLUMNS.map((column) => ({ ...column, title: column.rank ? h("button.sort", { onclick: () => sortBy(column) }, column.title) : column.title }));

  function oninput() {
    history.replaceState(null, "", address("nodes", { find: box.value }));
    show();
  }

  function sortBy(column) {
    [order, direction] = [column, column === order ? -direction : 1];
    show();
  }

  function show() {
    if (!nodes) return;
    const word = box.value.trim().toLowerCase();
    const found = nodes.filter((node) => [node.id, node.name, node.engine, node.standing].some((text) => text?.toLowerCase().includes(word)));
    found.sort((a, b) => direction * (order.rank(b) - order.rank(a)));
    headed.forEach(({ title }, index) => title.setAttribute?.("data-order", COLUMNS[index] === order ? direction : 0));
    fill(body, found.slice(0, limit).map((node) => tableRow(COLUMNS, node)));
    fill(below, note(nodes.length ? `${whole(Math.min(limit, found.length))} of ${counted(nodes.length, "node")}` : "No node has joined yet."));
    fill(detail, word && found.length === 1 && details(found[0]));
    more.hidden = found.length <= limit;
  }

  async function update() {
    nodes = await api("nodes");
    show();
  }
  return { element: h("div.stack", h("div.filters", box), card(null, table(headed, body), below, more), detail), update };
}

function details(node) {
  const counts = Object.entries(node.outcomes).filter(([, count]) => count);
  return card(
    h("code.id", node.id),
    node.reason && h("div.alarm", h("p", h("b", "Banned: "), node.reason)),
    facts([
      ["Engine", node.engine && h("bdi", node.engine)],
      ["Holds the policy of", node.step == null ? null : `step ${whole(node.step)}`],
      ["Quota", counted(node.quota, "turn")],
      ["Suspicion", figure(node.suspicion)],
      ...counts.map(([outcome, count]) => [`Leases ${outcome}`, link("leases", { node: node.id, outcome }, whole(count))]),
    ]),
    h("p", link("leases", { node: node.id }, "Its leases"), " · ", link("episodes", { node: node.id }, "Its episodes")),
  );
}
