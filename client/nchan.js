// A client for locations with `nchan_websocket_commands`: many channels on one WebSocket, which
// comes back by itself and resumes each of them. docs/commands.md describes it.

/**
 * @typedef {object} Options
 * @property {() => string | Promise<string>} [token] Called before each connection, and sent as `?token=`.
 * @property {(state: State) => void} [onState]
 * @property {number} [minDelay] The longest wait before a first retry, in milliseconds (500).
 * @property {number} [maxDelay] What that doubles up to while retries fail (30,000).
 */

/** @typedef {"connecting" | "open" | "closed"} State */

/**
 * @typedef {object} Message
 * @property {string} channel
 * @property {string} id
 * @property {string | Uint8Array} data Bytes if it is not UTF-8.
 * @property {string} [contentType]
 * @property {string} [event]
 */

/**
 * @typedef {object} Listener
 * @property {(message: Message) => void} onMessage
 * @property {() => void} [onSubscribe] The server has confirmed it. This repeats after each reconnect.
 * @property {() => void} [onGap] Messages may have been missed. Those that follow are complete.
 * @property {(error: NchanError) => void} [onEnd] It was refused, or its channel deleted (410).
 * @property {string} [after] The id to resume from.
 */

/**
 * @typedef {object} Subscription
 * @property {string} channel
 * @property {Listener} listener
 * @property {string | undefined} after
 * @property {boolean} isLive
 * @property {number} failures
 *
 * @typedef {object} Call
 * @property {{type: string, channel: string} & Record<string, unknown>} command
 * @property {(answer: {id?: string}) => void} resolve
 * @property {(error: NchanError) => void} reject
 */

/** A connection that lasts this many milliseconds makes the next retry a quick one again. */
const STABLE_MS = 5000;

export class NchanError extends Error {
  /**
   * @param {number} status An HTTP status, or 0 if there was no answer.
   * @param {string} reason
   */
  constructor(status, reason) {
    super(reason);
    this.name = "NchanError";
    this.status = status;
  }
}

export class Nchan {
  #url;
  #options;
  /** @type {State} */
  #state = "connecting";
  /** @type {WebSocket | undefined} */
  #socket;
  /** @type {Map<string, Subscription>} */
  #subscriptions = new Map();
  /** @type {Map<number, Call>} By `ref`. All are sent while the socket is open, and none otherwise. */
  #calls = new Map();
  #lastRef = 0;
  #failures = 0;

  /**
   * @param {string | URL} url It may be relative to the page.
   * @param {Options} [options]
   */
  constructor(url, options = {}) {
    this.#url = new URL(url, globalThis.location?.href).href.replace(/^http/, "ws");
    this.#options = options;
    this.#connect();
  }

  get state() {
    return this.#state;
  }

  /**
   * Follows a channel until the returned function is called.
   * @param {string} channel
   * @param {Listener} listener
   * @returns {() => void}
   */
  subscribe(channel, listener) {
    if (this.#state === "closed") throw new NchanError(0, "the client is closed");
    if (this.#subscriptions.has(channel)) throw new NchanError(409, "already subscribed to this channel");
    const subscription = { channel, listener, after: listener.after, isLive: false, failures: 0 };
    this.#subscriptions.set(channel, subscription);
    this.#join(subscription);
    return () => {
      if (!this.#isWanted(subscription)) return;
      this.#subscriptions.delete(channel);
      if (this.#state === "open") this.#call({ command: { type: "unsubscribe", channel }, resolve() {}, reject() {} });
    };
  }

  /**
   * Resolves once the server has accepted the message; while there is no connection, it waits for one.
   * After an error with status 0, the message may or may not have been published.
   * @param {string} channel
   * @param {unknown} data A string, a Uint8Array, or any other value to be published as JSON.
   * @param {{contentType?: string, event?: string}} [labels]
   * @returns {Promise<void>}
   */
  publish(channel, data, { contentType, event } = {}) {
    return new Promise((resolve, reject) => {
      if (this.#state === "closed") throw new NchanError(0, "the client is closed");
      // The copy is what gets sent, however the caller's value changes while it waits.
      const body = data instanceof Uint8Array ? { data_base64: toBase64(data) } : JSON.parse(JSON.stringify({ data }));
      const command = { type: "publish", channel, content_type: contentType, event, ...body };
      this.#call({ command, resolve: () => resolve(), reject });
    });
  }

  close() {
    if (this.#state === "closed") return;
    this.#socket?.close(1000);
    this.#subscriptions.clear();
    this.#abandonCalls("the client is closed", false);
    this.#setState("closed");
  }

  async #connect() {
    try {
      const url = new URL(this.#url);
      const token = await this.#options.token?.();
      if (this.#state === "closed") return;
      if (token) url.searchParams.set("token", token);
      const socket = (this.#socket = new WebSocket(url, "ws+json.nchan"));
      let openedAt = Infinity;
      socket.onopen = () => {
        openedAt = performance.now();
        this.#onOpen();
      };
      socket.onmessage = ({ data }) => this.#onFrame(JSON.parse(data));
      socket.onclose = (event) => {
        if (performance.now() - openedAt > STABLE_MS) this.#failures = 0;
        this.#onClose(event);
      };
    } catch (error) {
      console.error("nchan: cannot connect:", error);
      this.#reconnect();
    }
  }

  #reconnect() {
    if (this.#state !== "closed") this.#retry(this.#failures++, () => this.#state !== "closed" && this.#connect());
  }

  /**
   * The wait is random, so that clients who were cut off together do not return together.
   * @param {number} failures
   * @param {() => void} attempt
   */
  #retry(failures, attempt) {
    const { minDelay = 500, maxDelay = 30_000 } = this.#options;
    setTimeout(attempt, Math.random() * Math.min(maxDelay, minDelay * 2 ** failures));
  }

  #onOpen() {
    const waiting = [...this.#calls.values()];
    this.#calls.clear();
    this.#state = "open";
    // Subscriptions go first, so that they see what this client publishes.
    this.#subscriptions.forEach((subscription) => this.#join(subscription));
    waiting.forEach((call) => this.#call(call));
    this.#options.onState?.("open");
  }

  /** @param {CloseEvent} event */
  #onClose({ code, reason }) {
    this.#reconnect();
    if (this.#state !== "open") return;
    this.#subscriptions.forEach((subscription) => (subscription.isLive = false));
    // Before it closes in this way, the server answers every command that it has carried out.
    const canRepeat = code === 1001 && reason.startsWith("503");
    this.#abandonCalls(`the connection closed with ${code} ${reason}`.trim(), canRepeat);
    this.#setState("connecting");
  }

  /**
   * @param {string} reason
   * @param {boolean} keepsPublishes
   */
  #abandonCalls(reason, keepsPublishes) {
    for (const [ref, call] of this.#calls) {
      if (keepsPublishes && call.command.type === "publish") continue;
      this.#calls.delete(ref);
      call.reject(new NchanError(0, reason));
    }
  }

  /** @param {any} frame */
  #onFrame(frame) {
    if (frame.type === "ok" || frame.type === "error") {
      const call = this.#calls.get(frame.ref);
      this.#calls.delete(frame.ref);
      return frame.type === "ok" ? call?.resolve(frame) : call?.reject(new NchanError(frame.status, frame.reason));
    }
    // Until it is confirmed, whatever has its name belongs to an earlier subscription.
    const subscription = this.#subscriptions.get(frame.channel);
    if (!subscription?.isLive) return;
    if (frame.type === "message") {
      const { channel, id, content_type: contentType, event } = frame;
      subscription.after = id;
      subscription.listener.onMessage({ channel, id, contentType, event, data: frame.data ?? fromBase64(frame.data_base64) });
    } else if (frame.type === "gap") {
      subscription.listener.onGap?.();
    } else if (frame.type === "deleted") {
      this.#end(subscription, new NchanError(410, "the channel was deleted"));
    }
  }

  /** @param {Subscription} subscription */
  #join(subscription) {
    if (this.#state !== "open") return;
    const { channel, after } = subscription;
    const socket = this.#socket;
    this.#call({
      command: { type: "subscribe", channel, after },
      resolve: ({ id }) => {
        if (!this.#isWanted(subscription)) return;
        Object.assign(subscription, { after: id, isLive: true, failures: 0 });
        subscription.listener.onSubscribe?.();
      },
      reject: (error) => {
        // Without an answer, it is left to the next connection.
        if (error.status === 0 || !this.#isWanted(subscription)) return;
        if (error.status < 500 && error.status !== 429) return this.#end(subscription, error);
        this.#retry(subscription.failures++, () => {
          if (this.#socket === socket && this.#isWanted(subscription)) this.#join(subscription);
        });
      },
    });
  }

  /** @param {Subscription} subscription */
  #isWanted(subscription) {
    return this.#subscriptions.get(subscription.channel) === subscription;
  }

  /**
   * @param {Subscription} subscription
   * @param {NchanError} error
   */
  #end({ channel, listener }, error) {
    this.#subscriptions.delete(channel);
    if (listener.onEnd) listener.onEnd(error);
    else console.error(`nchan: the subscription to ${channel} has ended:`, error);
  }

  /** @param {Call} call */
  #call(call) {
    const ref = ++this.#lastRef;
    this.#calls.set(ref, call);
    if (this.#state === "open") this.#socket?.send(JSON.stringify({ ...call.command, ref }));
  }

  /** @param {State} state */
  #setState(state) {
    this.#state = state;
    this.#options.onState?.(state);
  }
}

/** @param {Uint8Array} bytes */
function toBase64(bytes) {
  return btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));
}

/** @param {string} text */
function fromBase64(text) {
  return Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
}
