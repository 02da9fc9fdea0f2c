// Shows the page that the address names, and keeps it live.
// A page is a function of the address's query. It returns {element, update(run)}, and `update` is called at each poll.

import { api, badge, fill, note } from "./dom.js";
import { episodesPage, leasesPage } from "./lists.js";
import { nodesPage } from "./nodes.js";
import { overviewPage } from "./overview.js";
import { episodePage, resultPage } from "./transcripts.js";

const POLL_MS = 2000;
const HIDDEN_POLL_MS = 30_000; // only for the tab's title
const PAGES = new Map([
  ["", [overviewPage, "#/"]],
  ["nodes", [nodesPage, "#/nodes"]],
  ["episodes", [episodesPage, "#/episodes"]],
  ["episode", [episodePage, "#/episodes"]],
  ["leases", [leasesPage, "#/leases"]],
  ["result", [resultPage, "#/leases"]],
]);
const missingPage = () => ({ element: note("There is no such page."), update() {} });

const $ = (selector) => document.querySelector(selector);
let page, timer;
let polls = 0;

function open() {
  const { pathname, searchParams } = new URL(location.hash.replace(/^#?\/*/, "/"), location.origin);
  const [build, tab] = PAGES.get(pathname.slice(1)) ?? [missingPage];
  for (const each of document.querySelectorAll("nav a")) each.ariaCurrent = each.hash === tab ? "page" : null;
  page = build(Object.fromEntries(searchParams));
  $("main").replaceChildren(page.element);
  scrollTo(0, 0);
  poll();
}

async function poll() {
  const number = ++polls;
  clearTimeout(timer);
  let trouble = "";
  try {
    const run = await api("overview");
    document.title = `${run.step}/${run.steps} ${run.state} · Commonweight`;
    fill($("#model"), run.model);
    fill($("#state"), badge(run.state));
    if (!document.hidden) await page.update(run);
  } catch (error) {
    trouble = error.name === "Error" ? error.message : gone(error);
  }
  if (number !== polls) return;
  $("#trouble").hidden = !trouble;
  fill($("#trouble"), trouble);
  timer = setTimeout(poll, document.hidden ? HIDDEN_POLL_MS : POLL_MS);
}

function gone(error) {
  console.warn(error);
  fill($("#state"), badge("no answer"));
  document.title = "no answer · Commonweight";
  return "The dashboard does not answer, so this is the last that it said. If the run has ended, `commonweight dashboard RUN` shows it again.";
}

addEventListener("hashchange", open);
document.addEventListener("visibilitychange", poll);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", poll);
open();
