// Asks its own location for the metrics and the top channels, and draws them.

export {};

const INTERVAL = 1000;
/** The charts show at least this many milliseconds, and widen to the most as readings come in. */
const SPAN = { least: 30_000, most: 300_000 };

/**
 * @typedef {{labels: Record<string, string>, value: number}} Sample
 * @typedef {{time: number, samples: Map<string, Sample[]>}} Scrape
 * @typedef {{time: number, value: number}} Point
 * @typedef {{group: string, id: string, subscribers: number, messages: number, bytes: number,
 *   last_message_id: string, upstream?: string}} Channel
 */

/** @param {string} selector @param {ParentNode} [within] */
const find = (selector, within = document) => /** @type {HTMLInputElement} */ (within.querySelector(selector));

/** Strings become text, never markup. @param {string} tag @param {...(Node | string)} children */
function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

// Numbers

const exact = new Intl.NumberFormat("en").format;
const rounded = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 }).format;
const compact = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, notation: "compact" }).format;

/** @param {number} number */
const count = (number) => (isNaN(number) ? "–" : number < 1e5 ? exact(Math.round(number)) : compact(number));

/** A slow rate is not shown as 0. @param {number} number */
const rate = (number) => (number < 10 ? exact(Number(number.toFixed(1))) : count(number));

/** @param {number} bytes */
function size(bytes) {
  if (isNaN(bytes)) return "– B";
  const power = Math.floor(Math.log2(Math.max(bytes, 1)) / 10);
  const number = bytes / 1024 ** power;
  return `${number < 1000 && power ? rounded(number) : count(number)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} seconds */
const duration = (seconds) => (isNaN(seconds) ? "–" : seconds < 1 ? `${rounded(seconds * 1000)} ms` : `${rounded(seconds)} s`);

/** @param {number} seconds */
const ago = (seconds) =>
  seconds < 1.5 ? "now" : seconds < 100 ? `${count(seconds)} s ago` : seconds < 6000 ? `${count(seconds / 60)} min ago` : `${count(seconds / 3600)} h ago`;

// Metrics

/** @param {string} text In Prometheus's format. @returns {Scrape} */
function parse(text) {
  const samples = new Map();
  for (const [, name, pairs = "", value] of text.matchAll(/^nchan_(\w+)(?:\{(.*)\})? (\S+)$/gm)) {
    const labels = Object.fromEntries([...pairs.matchAll(/(\w+)="((?:\\.|[^"])*)"/g)].map((pair) => pair.slice(1)));
    samples.set(name, [...(samples.get(name) ?? []), { labels, value: Number(value) }]);
  }
  return { time: performance.now(), samples };
}

/** @param {Scrape} scrape @param {string} name */
const all = (scrape, name) => scrape.samples.get(name) ?? [];

/** @param {Scrape} scrape @param {string} name @param {Record<string, string>} [labels] */
const total = (scrape, name, labels = {}) =>
  all(scrape, name)
    .filter((sample) => Object.entries(labels).every(([label, value]) => sample.labels[label] === value))
    .reduce((sum, sample) => sum + sample.value, 0);

/** What happened between two scrapes. */
class Interval {
  /** @param {Scrape} before @param {Scrape} now */
  constructor(before, now) {
    this.before = before;
    this.now = now;
  }

  /** Counters start over when nginx is restarted. @param {string} name @param {Record<string, string>} [labels] */
  increase(name, labels) {
    return Math.max(0, total(this.now, name, labels) - total(this.before, name, labels));
  }

  /** NaN at the first scrape. @param {string} name */
  rate(name) {
    return (1000 * this.increase(name)) / (this.now.time - this.before.time);
  }

  /** Interpolated within its bucket, as Prometheus does. NaN if nothing was timed. @param {number} share */
  delay(share) {
    const wanted = share * this.increase("delivery_delay_seconds_count");
    let [floor, below] = [0, 0];
    for (const { labels } of wanted ? all(this.now, "delivery_delay_seconds_bucket") : []) {
      const [bound, within] = [Number(labels.le), this.increase("delivery_delay_seconds_bucket", labels)];
      if (within >= wanted) return isNaN(bound) ? floor : floor + ((bound - floor) * (wanted - below)) / (within - below);
      [floor, below] = [bound, within];
    }
    return NaN;
  }
}

// Charts

/**
 * @param {string} id @param {string} title @param {string} unit
 * @param {(value: number) => string} format
 * @param {(interval: Interval) => [value: number, note: string]} read
 * @returns {(interval: Interval) => void}
 */
function chart(id, title, unit, format, read) {
  const template = /** @type {HTMLTemplateElement} */ (document.getElementById("chart"));
  const card = find("#charts").appendChild(find("section", template.content).cloneNode(true));
  const part = (/** @type {string} */ selector) => find(selector, /** @type {HTMLElement} */ (card));
  Object.assign(card, { id });
  part("h2").textContent = title;
  part(".figure span").textContent = unit;

  /** @type {Point[]} */
  let points = [];
  return (interval) => {
    const [{ time }, [value, note]] = [interval.now, read(interval)];
    points = [...points, { time, value }].filter((point) => time - point.time <= SPAN.most);
    const span = Math.max(SPAN.least, time - points[0].time);
    const top = ceiling(Math.max(0, ...points.map((point) => point.value || 0)), format === size);
    const lines = stretches(points).map((stretch) =>
      stretch.map((point) => [100 - (100 * (time - point.time)) / span, 100 - (100 * point.value) / (top || 1)]),
    );
    part("b").textContent = format(value);
    part(".note").textContent = note;
    part(".top").textContent = top ? format(top) : "";
    part(".span").textContent = ago(span / 1000);
    part(".line").setAttribute("d", lines.map((line) => `M${line[0]} ${line}`).join(""));
    part(".area").setAttribute("d", lines.map((line) => `M${line[0][0]},100 ${line}V100`).join(""));
  };
}

/** A round number for the top of a chart. @param {number} peak @param {boolean} isBinary */
function ceiling(peak, isBinary) {
  if (isBinary) return 2 ** Math.ceil(Math.log2(peak));
  const power = 10 ** Math.floor(Math.log10(peak));
  return power * ([1, 2, 3, 4, 6, 8].find((step) => step * power >= peak) ?? 10);
}

/** A line breaks off where there is no reading. @param {Point[]} points */
function stretches(points) {
  /** @type {Point[][]} */
  const found = [];
  let last = -Infinity;
  for (const point of points.filter((point) => !isNaN(point.value))) {
    if (point.time - last > 10 * INTERVAL) found.push([]);
    found[found.length - 1].push(point);
    last = point.time;
  }
  return found;
}

/** @param {string} verb @returns {(interval: Interval) => [number, string]} */
const traffic = (verb) => (interval) => [
  interval.rate(`${verb}_messages_total`),
  `${size(interval.rate(`${verb}_bytes_total`))}/s · ${count(total(interval.now, `${verb}_messages_total`))}\xa0in\xa0all`,
];

const charts = [
  chart("published", "Published", "/s", rate, traffic("published")),
  chart("delivered", "Delivered", "/s", rate, traffic("delivered")),
  chart("delay", "Delivery delay", "p99", duration, (it) => [it.delay(0.99), `median ${duration(it.delay(0.5))}`]),
  chart("subscribers", "Subscribers", "", count, (it) => [total(it.now, "subscribers"), `${rate(it.rate("disconnects_total"))} disconnects/s`]),
  chart("channels", "Channels", "", count, ({ now }) => [total(now, "channels"), `${count(total(now, "stored_messages"))} messages stored`]),
  chart("memory", "Shared memory", "", size, ({ now }) => {
    const [used, limit] = [total(now, "memory_used_bytes"), total(now, "memory_limit_bytes")];
    return [used, `${count((100 * used) / limit)}% of ${size(limit)}`];
  }),
];

// Lists

/** Underlines an element in proportion. @param {HTMLElement} target @param {number} part @param {number} whole */
function withShare(target, part, whole) {
  target.style.setProperty("--share", `${(100 * part) / (whole || 1)}%`);
  return target;
}

/** @param {string} selector @param {Sample[]} samples Each with one label. */
function showShares(selector, samples) {
  const whole = samples.reduce((sum, sample) => sum + sample.value, 0);
  const row = (/** @type {Sample} */ { labels, value }) =>
    withShare(element("div", element("dt", ...Object.values(labels)), element("dd", count(value))), value, whole);
  const rows = samples.filter((sample) => sample.value).sort((a, b) => b.value - a.value);
  find(selector).replaceChildren(...rows.map(row));
}

/** @param {Interval} interval */
function showBackends(interval) {
  const rows = all(interval.now, "backend_up").map(({ labels, value }) => {
    const [sum, commands] = ["sum", "count"].map((it) => interval.increase(`backend_command_seconds_${it}`, labels));
    const state = !value ? "down" : commands ? `up · ${duration(sum / commands)}` : "up";
    const row = element("div", element("dt", `${labels.upstream} `, element("small", labels.backend)), element("dd", state));
    return Object.assign(row, { className: value ? "up" : "down" });
  });
  find("#backends").replaceChildren(...rows);
}

// Asking

/** @param {string} query */
async function ask(query) {
  // Unlike a relative URL, this has no password even if the page's address does.
  const response = await fetch(`${location.origin}${location.pathname}?${query}`, { signal: AbortSignal.timeout(30_000) });
  if (!response.ok) throw new Error(`status ${response.status}`);
  return response;
}

/** @type {Scrape | undefined} */
let previous;

async function updateMetrics() {
  const now = parse(await (await ask("metrics")).text());
  const interval = new Interval(previous ?? now, now);
  charts.forEach((draw) => draw(interval));
  previous = now;
  showBackends(interval);
  showShares("#transports", all(now, "subscribers"));
  showShares("#disconnects", all(now, "disconnects_total"));
  showShares("#refusals", all(now, "refusals_total"));
  find("#server").textContent = `${location.host} · ${all(now, "build_info")[0].labels.version}`;
}

const choice = () => ({
  sort: /** @type {"bytes" | "subscribers"} */ (find("[name=sort]:checked").value),
  prefix: find("#prefix").value,
});

async function updateChannels() {
  const { sort, prefix } = choice();
  const response = await ask(`channels&limit=10&sort=${sort}&prefix=${encodeURIComponent(prefix)}`);
  const serverTime = Date.parse(response.headers.get("Date") ?? "") / 1000;
  /** @type {{channels: Channel[]}} */
  const { channels } = await response.json();
  if (sort !== choice().sort || prefix !== choice().prefix) return;
  const rows = channels.map((channel) => {
    const place = [channel.group, channel.upstream && `via ${channel.upstream}`].filter(Boolean).join(" ");
    const name = element("td", element("code", channel.id), element("small", place));
    const published = parseInt(channel.last_message_id);
    const cells = [count(channel.subscribers), count(channel.messages), size(channel.bytes), published ? ago(serverTime - published) : "–"];
    name.title = channel.id;
    return element("tr", withShare(name, channel[sort], channels[0][sort]), ...cells.map((text) => element("td", text)));
  });
  find("#list").replaceChildren(...rows);
}

/** @type {Map<Function, string>} */
const problems = new Map();

/**
 * Updates now and then, while the page is in view.
 * @param {() => Promise<void>} update
 * @param {(took: number) => number} pause From the milliseconds that an update took, those until the next.
 * @returns {() => void} Brings the next update forward.
 */
function repeat(update, pause) {
  let wake = () => {};
  (async () => {
    for (;;) {
      const [began, woken] = [performance.now(), new Promise((resolve) => (wake = () => resolve(0)))];
      if (!document.hidden) {
        await update().then(
          () => problems.delete(update),
          (error) => problems.set(update, error.name === "Error" ? error.message : "no answer"),
        );
        const [problem] = problems.values();
        find("#status").value = problem ?? "live";
        find("#status").dataset.state = problem ? "failed" : "live";
      }
      const wait = pause(performance.now() - began);
      await Promise.race([woken, new Promise((resolve) => setTimeout(resolve, wait))]);
    }
  })();
  return () => wake();
}

repeat(updateMetrics, () => INTERVAL);
// Finding the top means looking at every channel, which must not become a worker's main job.
const updateChannelsNow = repeat(updateChannels, (took) => Math.min(Math.max(2 * INTERVAL, 10 * took), 10 * INTERVAL));
find("#top").addEventListener("input", updateChannelsNow);
