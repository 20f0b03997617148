// Three ways to subscribe, with nothing but the browser's own APIs.
// Each follows `url` until the connection is lost or `signal` aborts, and then settles.

/**
 * @typedef {object} Listener
 * @property {() => void} onOpen
 * @property {(id: string, text: string) => void} onMessage
 *
 * @typedef {(url: URL, listener: Listener, signal: AbortSignal) => Promise<unknown>} Transport
 */

/** @type {Transport} */
function websocket(url, { onOpen, onMessage }, signal) {
  // With this subprotocol a message starts with "id: ID", other headers and an empty line.
  const socket = new WebSocket(url.href.replace(/^http/, "ws"), "ws+meta.nchan");
  socket.binaryType = "arraybuffer";
  socket.onopen = onOpen;
  socket.onmessage = ({ data }) => {
    /** @type {string} */
    const text = typeof data === "string" ? data : new TextDecoder().decode(data);
    onMessage(text.slice("id: ".length, text.indexOf("\n")), text.slice(text.indexOf("\n\n") + 2));
  };
  signal.onabort = () => socket.close();
  return new Promise((resolve) => (socket.onclose = resolve));
}

/** @type {Transport} */
function eventsource(url, { onOpen, onMessage }, signal) {
  const source = new EventSource(url);
  source.onopen = onOpen;
  source.onmessage = (event) => onMessage(event.lastEventId, event.data);
  return new Promise((resolve) => (source.onerror = signal.onabort = resolve)).then(() => source.close());
}

/** @type {Transport} */
async function longpoll(url, { onOpen, onMessage }, signal) {
  onOpen();
  for (;;) {
    const response = await fetch(url, { cache: "no-store", signal });
    if (!response.ok) return;
    // A poll's id comes in two headers: the second of the publish, and a tag within that second.
    const second = Date.parse(response.headers.get("Last-Modified") ?? "") / 1000;
    const id = `${second}:${response.headers.get("Etag")}`;
    onMessage(id, await response.text());
    url.searchParams.set("last_event_id", id);
  }
}

/** @type {Record<string, Transport>} */
export const transports = { websocket, eventsource, longpoll };
