// @ts-check
/// <reference lib="dom" />
/// <reference lib="dom.iterable" />

// Pages work without this. It brings them up to date in place, and adds the theme and the keys.

const root = document.documentElement;
root.dataset.theme = localStorage.getItem("theme") ?? "";

/**
 * Changes only what differs, so that scroll, focus and selection stay.
 * @param {Node} old
 * @param {Node} fresh
 * @returns {void}
 */
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (!(old instanceof Element && fresh instanceof Element)) {
    if (!isSelected(old)) old.nodeValue = fresh.nodeValue;
    return;
  }
  // What is being typed is the user's.
  if (old instanceof HTMLFormElement) return;
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  // Moving a row would take it from under the pointer, the focus or the selection.
  const isHeld = old.matches("tbody") &&
    (old.querySelector(".act:hover, :focus") !== null || isSelected(old));
  const unused = [...old.childNodes];
  /** @type {Node[]} */
  const wanted = [];
  for (const child of [...fresh.childNodes]) {
    const place = unused.findIndex((it) => identity(it) === identity(child));
    const match = place < 0 ? undefined : unused.splice(place, 1)[0];
    if (match) morph(match, child);
    wanted.push(match ?? child);
  }
  for (const gone of unused) gone.remove();
  wanted.forEach((child, place) => {
    if (isHeld) {
      if (child.parentNode !== old) old.append(child);
    } else if (old.childNodes[place] !== child) {
      old.insertBefore(child, old.childNodes[place] ?? null);
    }
  });
}

/**
 * @param {Node} node
 * @returns {string}
 */
function identity(node) {
  return node instanceof Element ? `${node.nodeName}#${node.id}` : node.nodeName;
}

/**
 * @param {Node} node
 * @returns {boolean}
 */
function isSelected(node) {
  const selection = getSelection();
  return selection !== null && !selection.isCollapsed && selection.containsNode(node, true);
}

/**
 * @param {HTMLElement} main
 * @returns {Promise<void>}
 */
async function update(main) {
  const lost = document.getElementById("lost");
  try {
    const reply = await fetch(location.href, { signal: AbortSignal.timeout(10_000) });
    if (reply.status === 401) return location.reload();
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    const fresh = page.querySelector("main");
    if (reply.status === 503 || !fresh) throw new Error(reply.statusText);
    morph(main, fresh);
    lost?.toggleAttribute("hidden", true);
  } catch {
    lost?.toggleAttribute("hidden", false);
  }
}

/** @returns {Promise<void>} */
async function keepUpToDate() {
  const [main, pause] = [document.querySelector("main"), document.getElementById("pause")];
  while (main && Number(main.dataset.refresh) > 0) {
    await new Promise((done) => setTimeout(done, 1000 * Number(main.dataset.refresh)));
    if (!document.hidden && pause?.ariaPressed !== "true") await update(main);
  }
  pause?.remove();
}

/** @returns {void} */
function switchTheme() {
  const isDark = root.dataset.theme
    ? root.dataset.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = isDark ? "light" : "dark";
  localStorage.setItem("theme", root.dataset.theme);
}

/**
 * @param {KeyboardEvent} event
 * @returns {void}
 */
function press(event) {
  if (event.target instanceof HTMLInputElement || event.ctrlKey || event.metaKey || event.altKey) return;
  const selector = /^[1-7]$/.test(event.key)
    ? `header nav a:nth-child(${event.key})`
    : { "/": "input[type=search]", p: "#pause" }[event.key];
  const target = selector && document.querySelector(selector);
  if (!(target instanceof HTMLElement)) return;
  event.preventDefault();
  target.focus();
  target.click();
}

addEventListener("DOMContentLoaded", () => {
  const pause = document.getElementById("pause");
  pause?.addEventListener("click", () => {
    pause.ariaPressed = String(pause.ariaPressed !== "true");
    pause.textContent = pause.ariaPressed === "true" ? "Paused" : "Pause";
  });
  document.getElementById("theme")?.addEventListener("click", switchTheme);
  document.addEventListener("keydown", press);
  keepUpToDate();
});
