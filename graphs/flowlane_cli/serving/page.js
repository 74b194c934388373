// Names come from clients, so they reach the page only through textContent.
const STATS_EVERY_MS = 1000;
const VIEW_EVERY_MS = 100;
const RATE_OVER = 5; // readings

const byId = (id) => document.getElementById(id);
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const inMs = (value) => (value === null ? "–" : `${value.toFixed(value < 10 ? 1 : 0)} ms`);
const cards = new Map();

function get(path) {
  const token = sessionStorage.getItem("token");
  return fetch(path, { headers: token ? { Authorization: `Bearer ${token}` } : {} });
}

async function showPictures(name, card) {
  const image = card.element.querySelector("img");
  while (cards.get(name) === card) {
    let wait = STATS_EVERY_MS;
    try {
      const reply = document.hidden ? null : await get(`view?stream=${encodeURIComponent(name)}`);
      if (reply?.status === 200) {
        const old = image.src;
        image.src = URL.createObjectURL(await reply.blob());
        await image.decode().finally(() => URL.revokeObjectURL(old));
        image.hidden = false;
        wait = VIEW_EVERY_MS;
      }
    } catch {
      // The status line says so when the server is away.
    }
    await pause(wait);
  }
}

function cardOf(name, hasPictures) {
  if (!cards.has(name)) {
    const card = { element: byId("card").content.firstElementChild.cloneNode(true), readings: [] };
    cards.set(name, card);
    byId("streams").append(card.element);
    if (hasPictures) showPictures(name, card);
  }
  return cards.get(name);
}

function showStream(name, stream, seconds, hasPictures) {
  const { element, readings } = cardOf(name, hasPictures);
  const { done, dropped, failed } = stream.frames;
  readings.push({ seconds, done });
  const first = readings.length > RATE_OVER ? readings.shift() : readings[0];
  const rate = (done - first.done) / (seconds - first.seconds);
  const notes = Object.entries(stream.drops).map(([reason, count]) => `${count} ${reason}`);
  if (stream.reconnects) notes.push(`${stream.reconnects} reconnects`);
  if (stream.error) notes.push(stream.error);
  const texts = {
    name, done, dropped, failed,
    state: stream.state,
    rate: Number.isFinite(rate) ? `${rate.toFixed(1)} fps` : "–",
    p50: inMs(stream.latency_ms.p50),
    p99: inMs(stream.latency_ms.p99),
    notes: notes.join(", "),
  };
  element.dataset.state = stream.state;
  for (const [key, text] of Object.entries(texts)) {
    element.querySelector(`.${key}`).textContent = text;
  }
}

async function refresh() {
  const reply = await get("stats");
  byId("login").hidden = reply.status !== 401;
  if (reply.status === 401) return sessionStorage.getItem("token") ? "Wrong token." : "";
  const stats = await reply.json();
  const listed = await (await get("streams")).json();
  const shown = new Map(
    Object.entries(stats.streams).filter(
      ([name, { state }]) => Object.hasOwn(listed, name) || state === "running",
    ),
  );
  for (const [name, card] of cards) {
    if (!shown.has(name)) {
      card.element.remove();
      cards.delete(name);
    }
  }
  for (const [name, stream] of shown) {
    showStream(name, stream, stats.seconds, Object.hasOwn(listed, name));
  }
  if (!shown.size) return "No streams or uploads yet.";
  const limit = stats.bottleneck === null ? "" : ` The busiest node is ${stats.bottleneck}.`;
  return `${stats.frames.done} frames done, ${stats.frames.dropped} dropped.${limit}`;
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim());
});

(async () => {
  for (;;) {
    byId("status").textContent = await refresh().catch(() => "The server does not answer.");
    await pause(STATS_EVERY_MS);
  }
})();
