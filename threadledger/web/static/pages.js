// Progressive enhancement: every page and form works without this script.
"use strict";

const root = document.documentElement;
const POLL_INTERVAL_MS = 2000;
const RESUBMIT_INTERVAL_MS = 3000;
const findElement = (selector, parent = document) => parent.querySelector(selector);
const delegateEvent = (type, selector, handler) =>
  document.addEventListener(type, (event) => {
    const target = event.target.closest?.(selector);
    if (target) handler(target, event);
  });
const hasNoModifierKey = (event) => !(event.ctrlKey || event.metaKey || event.shiftKey || event.altKey);

async function fetchPage(url) {
  const response = await fetch(url, { headers: { Accept: "text/html" } });
  if (!response.ok) throw new Error(response.statusText);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

delegateEvent("click", "[data-theme-switch]", () => {
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.theme = root.dataset.theme = isDark ? "light" : "dark";
});

delegateEvent("click", "[data-copy]", async (button) => {
  getSelection().selectAllChildren(button.previousElementSibling);
  button.textContent = await Promise.resolve()
    .then(() => navigator.clipboard.writeText(button.dataset.copy)) // the clipboard API requires HTTPS
    .then(() => "Copied", () => "Selected");
  setTimeout(() => (button.textContent = "Copy"), 1500);
});

delegateEvent("click", "[data-expand]", (button) => {
  button.textContent = button.previousElementSibling.classList.toggle("clamped") ? "Show all" : "Show less";
});

// A double click would submit a decision twice, and show only the error of the second request.
delegateEvent("submit", "form[method]", (form, event) => {
  if (event.timeStamp - form.dataset.submittedAt < RESUBMIT_INTERVAL_MS) event.preventDefault();
  else form.dataset.submittedAt = event.timeStamp;
});

delegateEvent("submit", "[data-busy]", (form) => {
  const button = findElement("button", form);
  const label = button.lastChild.data;
  button.disabled = true;
  button.lastChild.data = form.dataset.busy;
  addEventListener("pageshow", () => ([button.disabled, button.lastChild.data] = [false, label]), { once: true });
});

// Roving tabindex: a chart is one tab stop, and the arrow keys move between its columns.
delegateEvent("keydown", "[data-roving-tabindex] a", (column, event) => {
  const columns = [...column.parentNode.querySelectorAll("a")];
  const index = columns.indexOf(column);
  const next = columns[{ ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: columns.length - 1 }[event.key]];
  if (!next || !hasNoModifierKey(event)) return;
  event.preventDefault();
  [column.tabIndex, next.tabIndex] = [-1, 0];
  next.focus();
});

delegateEvent("change", "[data-submit]", (field) => field.form.requestSubmit());

// Omit empty parameters from the URL.
delegateEvent("submit", "form:not([method])", (form, event) => {
  event.preventDefault();
  location.search = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
});

delegateEvent("click", ".list [data-row], .waterfall [data-row], .graph [data-row]", (row, event) => {
  if (!event.target.closest("a") && getSelection().isCollapsed && hasNoModifierKey(event)) findElement("a[href]", row)?.click();
});

document.addEventListener("click", (event) => {
  for (const menu of document.querySelectorAll(".menu[open]")) menu.open = menu.contains(event.target);
  if (event.target.matches(".drawer")) event.target.close();
});

delegateEvent("click", "main a[data-open-drawer]", async (link, event) => {
  if (!hasNoModifierKey(event)) return;
  event.preventDefault();
  const details = await fetchPage(link.href).then((page) => findElement("[data-drawer-content]", page), () => null);
  if (!details) return location.assign(link.href);
  const drawer = findElement(".drawer");
  findElement("[data-drawer-link]").href = link.href;
  findElement(".drawer > div").replaceChildren(details);
  drawer.showModal();
  drawer.scrollTop = 0;
});

function showTooltip(column) {
  const tooltip = findElement(".tooltip");
  const createCell = (text) => Object.assign(document.createElement("span"), { textContent: text });
  tooltip.replaceChildren(...column.dataset.tooltip.split(/[\t\n]/).map(createCell));
  tooltip.hidden = false;
  const { left, right, top } = column.getBoundingClientRect();
  const fitsOnRight = right + 8 + tooltip.offsetWidth < root.clientWidth;
  tooltip.style.left = `${fitsOnRight ? right + 8 : Math.max(left - 8 - tooltip.offsetWidth, 0)}px`;
  tooltip.style.top = `${Math.max(top, 8)}px`;
}
for (const type of ["pointerover", "focusin"]) delegateEvent(type, "[data-tooltip]", showTooltip);
for (const type of ["pointerout", "focusout"]) delegateEvent(type, "[data-tooltip]", () => (findElement(".tooltip").hidden = true));

delegateEvent("pointerover", "time:not([data-local])", (time) => {
  time.dataset.local = "";
  const date = new Date(time.dateTime);
  if (date.getTimezoneOffset()) time.title += `\n${date.toLocaleString()} local time`;
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && findElement(".menu[open]")) {
    findElement(".menu[open] summary").focus();
    findElement(".menu[open]").open = false;
  }
  if (event.target.closest("input, textarea, select, dialog") || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "/" && findElement("[type=search]")) {
    event.preventDefault();
    findElement("[type=search]").focus();
  } else if (event.key === "j" || event.key === "k") {
    const rows = [...document.querySelectorAll("main [data-row]:has(a[href])")];
    const row = rows[Math.max(rows.indexOf(event.target.closest("[data-row]")) + (event.key === "j" ? 1 : -1), 0)];
    if (row) findElement("a[href]", row).focus();
  }
});

// Replace the live region if the server's HTML differs from `currentHtml`. Preserve the focus and scroll position.
async function refreshLiveRegion(currentHtml) {
  const region = findElement("[data-live]");
  if (!document.hidden && getSelection().isCollapsed && !findElement(".drawer[open]")) {
    const page = await fetchPage(location.href).catch(() => null);
    root.classList.toggle("offline", !page);
    const newRegion = page && findElement("[data-live]", page);
    if (page && !newRegion) return location.reload();
    if (newRegion && newRegion.innerHTML !== currentHtml) {
      currentHtml = newRegion.innerHTML;
      const url = CSS.escape(document.activeElement.getAttribute("href"));
      const findMatchingLinks = (parent) => [...parent.querySelectorAll(`a[href="${url}"]`)];
      const focusedIndex = findMatchingLinks(region).indexOf(document.activeElement);
      const isAtEnd = scrollY > 0 && innerHeight + scrollY > root.scrollHeight - 40;
      region.replaceWith(newRegion);
      findMatchingLinks(newRegion)[focusedIndex]?.focus({ preventScroll: true });
      if (isAtEnd && newRegion.dataset.live === "thread") scrollTo(0, root.scrollHeight);
    }
  }
  setTimeout(refreshLiveRegion, POLL_INTERVAL_MS, currentHtml);
}

document.addEventListener("DOMContentLoaded", () => {
  const currentLink = findElement(".index [aria-current]");
  if (currentLink) currentLink.parentNode.scrollLeft = currentLink.offsetLeft - 40;
  const region = findElement("[data-live]");
  if (region) setTimeout(refreshLiveRegion, POLL_INTERVAL_MS, region.innerHTML);
  if (region?.dataset.live === "thread") scrollTo(0, root.scrollHeight);
});

if (localStorage.theme) root.dataset.theme = localStorage.theme;
