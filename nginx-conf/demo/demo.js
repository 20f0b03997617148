// The demo page: shows one channel over the chosen transport, and publishes to it.

import { transports } from "./transports.js";

const RECONNECT_DELAY_MS = 1000;
const MAX_SHOWN = 200;

/**
 * @template {HTMLElement} T
 * @param {string} id
 * @param {new () => T} type
 * @returns {T}
 */
function element(id, type) {
  const found = document.getElementById(id);
  if (found instanceof type) return found;
  throw new Error(`#${id} is not a ${type.name}`);
}

const subscription = element("subscription", HTMLFormElement);
const channelInput = element("channel", HTMLInputElement);
const transport = element("transport", HTMLSelectElement);
const status = element("status", HTMLOutputElement);
const messages = element("messages", HTMLOListElement);
const text = element("text", HTMLInputElement);
const error = element("error", HTMLOutputElement);

let channel = "";
let lastId = "";
let current = new AbortController();

/** @param {"pub" | "sub"} path */
function endpoint(path) {
  return new URL(`${path}?id=${channel}`, location.href);
}

/** @param {"connecting" | "live"} state */
function showStatus(state) {
  status.value = status.dataset.state = state;
}

/**
 * @param {string} id
 * @param {string} body
 */
function showMessage(id, body) {
  lastId = id;
  const item = messages.appendChild(document.createElement("li"));
  item.appendChild(document.createElement("span")).textContent = body;
  item.appendChild(document.createElement("code")).textContent = id;
  if (messages.children.length > MAX_SHOWN) messages.firstElementChild?.remove();
  messages.scrollTop = messages.scrollHeight;
}

/** Follows the form's channel. A new connection resumes after the last message, so none is lost. */
async function subscribe() {
  if (!subscription.reportValidity()) return;
  if (channel !== channelInput.value) {
    channel = channelInput.value;
    lastId = "";
    messages.replaceChildren();
    element("curl", HTMLPreElement).textContent = `curl -d 'Hello, world' '${endpoint("pub")}'`;
  }

  current.abort();
  const { signal } = (current = new AbortController());
  const listener = { onOpen: () => showStatus("live"), onMessage: showMessage };
  showStatus("connecting");
  while (!signal.aborted) {
    const url = endpoint("sub");
    if (lastId) url.searchParams.set("last_event_id", lastId);
    await Promise.allSettled([transports[transport.value](url, listener, signal)]);
    if (signal.aborted) return;
    showStatus("connecting");
    await new Promise((resolve) => setTimeout(resolve, RECONNECT_DELAY_MS));
  }
}

/** @param {SubmitEvent} event */
async function publish(event) {
  event.preventDefault();
  const body = text.value;
  text.value = error.value = "";
  try {
    const response = await fetch(endpoint("pub"), { method: "POST", body });
    if (!response.ok) throw new Error(`status ${response.status}`);
  } catch (reason) {
    text.value ||= body;
    error.value = `Not published. ${reason}`;
  }
}

subscription.addEventListener("change", subscribe);
subscription.addEventListener("submit", (event) => event.preventDefault());
element("publisher", HTMLFormElement).addEventListener("submit", publish);
subscribe();
