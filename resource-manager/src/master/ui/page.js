// Refreshes the page by patching the DOM in place, which preserves scroll positions, the text selection and the focus.
"use strict";

const REFRESH_INTERVAL_MILLIS = 500;
const FETCH_TIMEOUT_MILLIS = 5000;
/** Size limits for a hovered table and for a paused log, which gain new entries without losing old ones. */
const MAX_FROZEN_ROWS = 100;
const MAX_PAUSED_LINES = 5000;
/** Terminal states. A row that the master no longer lists may keep showing one of them, because it cannot change. */
const TERMINAL_STATES = ["succeeded", "failed", "killed", "cancelled", "finished", "accepted", "declined", "expired", "taken back", "stopped"];
const root = document.documentElement;
/** The logs that do not follow new output during the current refresh. @type {Set<Node>} */
let pausedLogs = new Set();
/** The `scrollTop` of each log at the time when a hover or a selection paused it. @type {WeakMap<Element, number>} */
const pausedScrollTops = new WeakMap();
/** The padding, in pixels, that is added above the view to keep the hovered element under the pointer. */
let anchorOffset = 0;

/** @param {Node} node */
function getKey(node) {
  return node instanceof Element ? node.getAttribute("data-key") ?? node.getAttribute("id") : null;
}

/** @param {Node} node */
function isSelected(node) {
  const selection = getSelection();
  return selection !== null && !selection.isCollapsed && selection.containsNode(node, true);
}

/** @param {Node} node */
function hasFocusOrSelection(node) {
  return isSelected(node) || node.contains(document.activeElement);
}

/** Updates `target` in place to match `source`. @param {Node} target @param {Node} source */
function patchNode(target, source) {
  if (target.isEqualNode(source)) return;
  if (target instanceof Element && source instanceof Element) {
    for (const name of target.getAttributeNames()) {
      // The user, not the server, sets the `open` attribute of a `details` element.
      if (!source.hasAttribute(name) && name !== "open") target.removeAttribute(name);
    }
    for (const { name, value } of source.attributes) {
      if (target.getAttribute(name) !== value) target.setAttribute(name, value);
    }
    patchChildren(target, source);
  } else if (target instanceof Text && source instanceof Text) {
    patchText(target, source.data);
  }
}

/**
 * Sets the content of `node` to `text`. Only the range that differs is replaced, which preserves a selection of the rest.
 * @param {Text} node
 * @param {string} text
 */
function patchText(node, text) {
  const minLength = Math.min(node.length, text.length);
  let prefix = 0;
  while (prefix < minLength && node.data[prefix] === text[prefix]) prefix++;
  let suffix = 0;
  while (prefix + suffix < minLength && node.data.at(-1 - suffix) === text.at(-1 - suffix)) suffix++;
  node.replaceData(prefix, node.length - prefix - suffix, text.slice(prefix, text.length - suffix));
}

/**
 * Marks `element`, or the rows in it, as no longer listed by the master. A state badge that is not terminal is replaced.
 * @param {Element} element
 */
function markStale(element) {
  for (const row of element.matches("tr, a") ? [element] : element.querySelectorAll("tbody tr")) {
    const badges = [...row.querySelectorAll(".badge")];
    const isTerminal = TERMINAL_STATES.includes(badges[0]?.getAttribute("data-state") ?? "");
    row.setAttribute("data-stale", isTerminal ? "final" : "unknown");
    for (const badge of isTerminal ? [] : badges) {
      badge.setAttribute("data-state", "stale");
      badge.textContent = "not listed";
    }
  }
}

/**
 * Updates `list` without moving or removing its rows. Marks those in `stale`, and appends the new ones in `current`.
 * @param {Element} list
 * @param {Node[]} current
 * @param {Set<Node>} stale
 */
function updateFrozenRows(list, current, stale) {
  const maxCount = list.matches("tbody") ? MAX_FROZEN_ROWS : 0;
  for (const row of stale) if (row instanceof Element) markStale(row);
  for (const row of current) if (row.parentNode !== list && list.childElementCount < maxCount) list.append(row);
  list.toggleAttribute("data-frozen", stale.size > 0 || current.some((row, index) => list.childNodes[index] !== row));
}

/**
 * Appends the new lines in `current` to `log` without removing any, and inserts a notice where lines were skipped.
 * @param {Element} log
 * @param {Node[]} current
 */
function appendLogLines(log, current) {
  log.toggleAttribute("data-frozen", true);
  for (const line of current) {
    if (line.parentNode === log || !(line instanceof HTMLSpanElement) || log.childElementCount >= MAX_PAUSED_LINES) continue;
    if (log.lastElementChild?.getAttribute("data-end") !== getKey(line)) {
      log.append(Object.assign(document.createElement("i"), { className: "faint gap", textContent: "Some lines are only in the whole log" }));
    }
    log.append(line);
  }
}

/**
 * Patches the children of `target` to match those of `source`. Children are paired by node name and key, then by order.
 * @param {Element} target
 * @param {Element} source
 */
function patchChildren(target, source) {
  /** @param {Node} node */
  const getIdentity = (node) => `${node.nodeName} ${getKey(node)}`;
  const unmatched = Map.groupBy([...target.childNodes].reverse(), getIdentity);
  const current = [...source.childNodes].map((child) => {
    const match = unmatched.get(getIdentity(child))?.pop();
    if (match) patchNode(match, child);
    return match ?? child;
  });
  const stale = new Set([...unmatched.values()].flat());
  if (target.matches("table:hover > tbody, .choices:hover")) return updateFrozenRows(target, current, stale);
  if (pausedLogs.has(target) && target.querySelector("span")) return appendLogLines(target, current);
  for (const child of stale) {
    const isRetained = child instanceof Element && (child.matches("tr") ? hasFocusOrSelection(child) : !current.some((node) => getKey(node) === "sign-in") && child.matches(":has(table:hover)"));
    if (isRetained) markStale(child);
    else child.remove();
  }
  let cursor = target.firstChild;
  for (const child of current) {
    while (cursor && stale.has(cursor)) cursor = cursor.nextSibling;
    // Moving a node would clear its focus and selection, so a node that has either stays, and the others move around it.
    if (child === cursor || (child.parentNode === target && hasFocusOrSelection(child))) cursor = child.nextSibling;
    else target.insertBefore(child, cursor);
  }
}

/** Whether `log` is scrolled up, hovered or selected, and so must not scroll to its last line. @param {Element} log */
function shouldPauseLog(log) {
  const isAtEnd = log.scrollTop + log.clientHeight >= log.scrollHeight - 8;
  if (!isAtEnd && pausedScrollTops.get(log) !== log.scrollTop) return true;
  const isPaused = log.matches(":hover") || isSelected(log);
  if (isPaused) pausedScrollTops.set(log, log.scrollTop);
  else pausedScrollTops.delete(log);
  return isPaused;
}

/** Records the position of the hovered element. Returns a function that restores that position after a patch. */
function recordPointerPosition() {
  const anchor = [...document.querySelectorAll("main :is(.card, .tabs, tr, .log, button, summary):hover")].at(-1);
  const top = anchor?.getBoundingClientRect().top ?? 0;
  const headers = [...document.querySelectorAll("table:hover th")].filter((header) => header instanceof HTMLElement);
  const widths = headers.map((header) => header.getBoundingClientRect().width);
  return () => {
    for (const [index, header] of headers.entries()) header.style.width = `${widths[index]}px`;
    headers[0]?.closest("table")?.classList.add("pinned");
    if (!document.querySelector("main:hover")) return scrollWithOffset(null);
    const shift = anchor?.isConnected ? anchor.getBoundingClientRect().top - top : 0;
    if (Math.abs(shift) > 0.5) scrollWithOffset(scrollY + shift - anchorOffset);
  };
}

/**
 * Scrolls to `position`, adding padding if that is beyond either end of the page. `null` removes the padding.
 * @param {number | null} position
 */
function scrollWithOffset(position) {
  anchorOffset = Math.max(0, -(position ?? 0));
  root.style.setProperty("--anchor-offset", `${anchorOffset}px`);
  root.style.minHeight = position === null ? "" : `${position + innerHeight}px`;
  if (position !== null) scrollTo(scrollX, position + anchorOffset);
}

async function refresh() {
  const headers = { "Firesteel-Refresh": "1" };
  const response = await fetch(location.href, { headers, signal: AbortSignal.timeout(FETCH_TIMEOUT_MILLIS) });
  const newDocument = new DOMParser().parseFromString(await response.text(), "text/html");
  pausedLogs = new Set([...document.querySelectorAll(".log")].filter(shouldPauseLog));
  const restorePointerPosition = recordPointerPosition();
  for (const id of ["sections", "view"]) {
    const [currentElement, newElement] = [document.getElementById(id), newDocument.getElementById(id)];
    if (!currentElement || !newElement) throw new Error(`the page or the response has no element with id "${id}"`);
    patchNode(currentElement, newElement);
  }
  document.title = newDocument.title;
  restorePointerPosition();
  for (const log of document.querySelectorAll(".log")) if (!pausedLogs.has(log)) log.scrollTop = log.scrollHeight;
}

async function runRefreshLoop() {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, REFRESH_INTERVAL_MILLIS));
    if (document.hidden) continue;
    const isOffline = await refresh().then(() => false, () => true);
    document.getElementById("offline")?.toggleAttribute("hidden", !isOffline);
  }
}

function switchTheme() {
  const isDark = (root.style.colorScheme || (matchMedia("(prefers-color-scheme: dark)").matches && "dark")) === "dark";
  root.style.colorScheme = isDark ? "light" : "dark";
  localStorage.setItem("theme", root.style.colorScheme);
}

// This runs before the first paint, so that the other theme does not flash.
root.style.colorScheme = localStorage.getItem("theme") ?? "";

addEventListener("DOMContentLoaded", () => {
  document.getElementById("theme")?.addEventListener("click", switchTheme);
  for (const log of document.querySelectorAll(".log")) log.scrollTop = log.scrollHeight;
  const activeNode = document.querySelector(".node:is([data-state=running], [data-state=failed])");
  const graph = document.getElementById("graph");
  if (graph && activeNode instanceof HTMLElement) graph.scrollTo(activeNode.offsetLeft - (graph.clientWidth - activeNode.offsetWidth) / 2, 0);
  runRefreshLoop();
});
