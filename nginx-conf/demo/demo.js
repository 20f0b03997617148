// The demo page: a chat whose rooms are channels, all on one socket.

import { Nchan } from "./nchan.js";

const FIRST_ROOM = "demo";
const MAX_LINES = 500;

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

/**
 * Adds an element to `parent`. Whatever `text` holds, it is shown as text.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {HTMLElement} parent
 * @param {Tag} tag
 */
function add(parent, tag, text = "") {
  const child = parent.appendChild(document.createElement(tag));
  child.textContent = text;
  return child;
}

const status = element("status", HTMLOutputElement);
const lines = element("lines", HTMLElement);
const roomInput = element("room", HTMLInputElement);
const nameInput = element("name", HTMLInputElement);
const textInput = element("text", HTMLInputElement);
const error = element("error", HTMLOutputElement);

const client = new Nchan("socket", {
  onState: (state) => (status.value = status.dataset.state = state === "open" ? "live" : state),
});

/** @type {Map<string, Room>} */
const rooms = new Map();
/** @type {Room | undefined} */
let current;

class Room {
  tab = add(element("rooms", HTMLUListElement), "li");
  list = document.createElement("ol");
  unread = 0;

  /** @param {string} name */
  constructor(name) {
    this.name = this.tab.dataset.room = name;
    const opener = add(this.tab, "button", name);
    opener.onclick = () => show(this);
    this.badge = add(opener, "small");
    const leaver = add(this.tab, "button", "×");
    leaver.className = "leave";
    leaver.ariaLabel = leaver.title = `Leave ${name}`;
    leaver.onclick = () => this.leave();

    this.unsubscribe = client.subscribe(name, {
      onMessage: (message) => this.addMessage(message),
      onGap: () => this.addNotice("Some messages may be missing here."),
      onEnd: (reason) => this.addNotice(`This room is closed: ${reason.message}.`),
    });
    rooms.set(name, this);
  }

  leave() {
    this.unsubscribe();
    this.tab.remove();
    rooms.delete(this.name);
    if (current === this) show([...rooms.values()].at(-1));
  }

  /** @param {import("./nchan.js").Message} message */
  addMessage({ id, data }) {
    const { name, text } = parse(typeof data === "string" ? data : `(${data.length} bytes)`);
    const line = add(this.list, "li");
    add(line, "b", name);
    add(line, "span", text);
    // An id starts with the second of its publish.
    add(line, "time", new Date(parseInt(id) * 1000).toLocaleTimeString([], { timeStyle: "short" })).title = id;
    this.grew();
  }

  /** @param {string} text */
  addNotice(text) {
    add(this.list, "li", text).className = "notice";
    this.grew();
  }

  grew() {
    if (this.list.children.length > MAX_LINES) this.list.firstElementChild?.remove();
    if (current === this) lines.scrollTop = lines.scrollHeight;
    else this.badge.textContent = String(++this.unread);
  }
}

/**
 * The page publishes JSON. Anything else, such as what curl sends, is shown as it is.
 * @param {string} body
 * @returns {{name: string, text: string}}
 */
function parse(body) {
  try {
    const { name, text } = JSON.parse(body);
    if (typeof name === "string" && typeof text === "string") return { name, text };
  } catch {
    // It is not JSON.
  }
  return { name: "anonymous", text: body };
}

/** @param {Room | undefined} room */
function show(room) {
  current = room;
  rooms.forEach((other) => (other.tab.ariaCurrent = String(other === room)));
  lines.replaceChildren(...(room ? [room.list] : []));
  lines.scrollTop = lines.scrollHeight;
  textInput.disabled = !room;
  const url = new URL(`pub?id=${room?.name ?? FIRST_ROOM}`, location.href);
  element("curl", HTMLPreElement).textContent = `curl -d 'Hello, world' '${url}'`;
  if (!room) return;
  room.unread = 0;
  room.badge.textContent = "";
}

element("join", HTMLFormElement).onsubmit = (event) => {
  event.preventDefault();
  show(rooms.get(roomInput.value) ?? new Room(roomInput.value));
  roomInput.value = "";
  textInput.focus();
};

element("say", HTMLFormElement).onsubmit = async (event) => {
  event.preventDefault();
  if (!current) return;
  const text = textInput.value;
  textInput.value = error.value = "";
  try {
    await client.publish(current.name, { name: nameInput.value, text });
  } catch (reason) {
    textInput.value ||= text;
    error.value = `The message was not confirmed. ${reason}`;
  }
};

nameInput.value = `guest${Math.floor(Math.random() * 900) + 100}`;
show(new Room(FIRST_ROOM));
