// What the page knows, and all that changes it.

import { drawAgent } from "./agent.js";
import { call, setToken, stream, takeToken } from "./api.js";
import { drawChat, unstored } from "./chat.js";
import { $, count, fill, h } from "./dom.js";
import { drawPrompt } from "./prompt.js";

const POLL = 1000; // milliseconds between looks at the agent's file
let agent = null;
let view = null;
const ran = new Map(); // by session: calls that a hook or a script made, which no store keeps

const forUser = ({ user }) => (user ? `?${new URLSearchParams({ user_id: user })}` : "");
const address = (of, more = "") => `sessions/${encodeURIComponent(of.id)}${more}${forUser(of)}`;
const withPerson = () => view.session.status === "human";
const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

function draw(...parts) {
  view.agent = agent;
  for (const part of parts.length ? parts : [drawChat, drawPrompt, drawAgent]) part(view, act);
  $("send").textContent = view.running ? "Stop" : "Send";
  $("message").placeholder = withPerson() ? "Reply as a person" : "Write a message";
  $("save").disabled = !agent.file || !view.session.turns || Boolean(view.running);
}

async function open(id, user) {
  view?.running?.abort();
  history.replaceState(null, "", `#${new URLSearchParams(user ? { session: id, user } : { session: id })}`);
  view = {
    id,
    user,
    session: blank(),
    calls: [],
    chosen: null, // the index of a call, or null for the next one
    topic: null, // whose next call
    next: {},
    pending: Object.create(null), // state that goes with the next turn
    changed: new Set(),
    notes: [],
  };
  if (!ran.has(address(view))) ran.set(address(view), []);
  view.ran = ran.get(address(view));
  await refresh(view);
  $("log").scrollTop = $("log").scrollHeight;
}

const blank = () => ({ messages: [], state: {}, plan: [], turns: 0 });

/** Reads `mine` from the server. By the time that is done, another session may be open. */
async function refresh(mine, onRead) {
  try {
    const stored = call(address(mine)).catch((error) => {
      if (error.status === 404) return blank();
      throw error;
    });
    [mine.session, mine.calls] = await Promise.all([stored, call(address(mine, "/calls"))]);
    onRead?.();
  } catch (error) {
    mine.notes.push({ kind: "error", text: error.message });
  }
  mine.chosen = mine.calls.length ? mine.calls.length - 1 : null;
  mine.running = mine.speaker = null;
  await preview(mine);
}

async function preview(mine, topic = null) {
  const ask = (path, more) =>
    call(path + forUser(mine), { session_id: mine.id, state: mine.pending, ...more });
  mine.topic = topic;
  if (mine === view) draw();
  const [next, welcome] = await Promise.allSettled([ask("explain", { agent: topic }), ask("welcome")]);
  if (mine.topic === topic) mine.next = { prompt: next.value, error: next.reason?.message };
  mine.welcome = welcome.value?.text;
  if (mine === view) draw();
}

async function takeTurn(body) {
  const mine = view;
  const [{ signal }, turns] = [(mine.running = new AbortController()), mine.session.turns];
  const said = body.messages;
  Object.assign(mine, { notes: [], changed: new Set() });
  mine.session.approval = null;
  if (said) mine.session.messages.push({ role: "user", origin: "user", text: said, turn: turns + 1 });
  draw();
  $("log").scrollTop = $("log").scrollHeight;
  try {
    const request = { ...body, state: mine.pending, trace: true };
    for await (const event of stream(address(mine, "/turns"), request, signal)) {
      apply(mine, event);
      if (mine === view) event.type === "text" ? drawSoon() : draw();
    }
    settle(mine);
  } catch (error) {
    if (!signal.aborted) mine.notes.push({ kind: "error", text: error.message });
    else await new Promise((resolve) => setTimeout(resolve, 300)); // the server stores what it got
  }
  const live = mine.session.messages;
  await refresh(mine, () => mine.ran.push(...unstored(live, mine.session.messages)));
  const kept = mine.session.messages.findLast((message) => message.origin === "user");
  if (said && kept?.text !== said && mine === view) $("message").value ||= said;
}

async function actAsPerson(body) {
  const mine = view;
  mine.notes = [];
  try {
    await call(address(mine, "/human"), body);
  } catch (error) {
    mine.notes.push({ kind: "error", text: error.message });
    if (mine === view) $("message").value ||= body.text ?? "";
  }
  await refresh(mine);
}

/** While a person has the session, its user writes from elsewhere. */
async function listen(mine) {
  const now = await call(address(mine)).catch(() => mine.session);
  if (now.updated_at !== mine.session.updated_at && !mine.running) await refresh(mine);
}

/** Once stored, state must not undo what tools set. Only `temp:` keys go with every turn. */
function settle({ pending }) {
  for (const key in pending) if (!key.startsWith("temp:")) delete pending[key];
}

let frame = 0;
function drawSoon() {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(() => draw(drawChat));
}

/** Shows an event at once. What the server has stored replaces all this when the turn ends. */
function apply(mine, event) {
  const { session } = mine;
  const reply = () => {
    const last = session.messages.at(-1);
    if (last?.live && last.agent === event.agent && !last.calls.length) return last;
    const message = { role: "assistant", agent: event.agent, text: "", calls: [], shown: true, live: true };
    session.messages.push(message);
    return message;
  };
  mine.speaker = event.to ?? event.agent;
  if (event.type === "text") {
    const message = reply();
    message.text = (message.text + event.content).trimStart();
  } else if (event.type === "tool_call") {
    reply().calls.push({ ...event, id: event.call_id });
  } else if (event.type === "tool_result") {
    session.messages.push({ ...event, role: "tool", text: event.result });
  } else if (event.type === "state") {
    settle(mine);
    for (const [key, value] of Object.entries(event.changed)) {
      const before = JSON.stringify(session.state[key] ?? agent.state[key] ?? null);
      if (JSON.stringify(value) !== before) mine.changed.add(key);
    }
    session.state = { ...session.state, ...event.changed };
    for (const key of event.removed) delete session.state[key];
  } else if (event.type === "plan") {
    session.plan = event.items;
  } else if (event.type === "call") {
    const prompt = { phase: "reason", tools: [], ...event.record.prompt };
    for (const section of prompt.sections) section.tokens = Math.ceil(new Blob([section.text]).size / 4);
    mine.chosen = mine.calls.push({ ...event.record, prompt, call: (mine.calls.at(-1)?.call ?? 0) + 1 }) - 1;
  } else if (event.type === "notice") {
    mine.notes.push({ kind: "warning", text: event.message });
  } else if (event.type === "handover" && event.status === "unavailable") {
    mine.notes.push({ kind: "warning", text: "The agent asked for a person. To be one, serve it with --handover." });
  }
}

const act = {
  decide(id, yes) {
    $("message").focus();
    takeTurn({ approvals: { [id]: yes } });
  },
  handBack() {
    $("message").focus();
    actAsPerson({ hand_back: true });
  },
  showCall(index) {
    view.chosen = index;
    if (index === null) preview(view);
    else draw(drawPrompt);
  },
  showCallOf(name, turn) {
    const index = view.calls.findLastIndex((c) => c.turn === turn && c.prompt.agent === name);
    if (index >= 0) act.showCall(index);
    showPane("prompt");
  },
  showTopic(name) {
    view.chosen = null;
    preview(view, name);
    showPane("prompt");
  },
};

function showPane(name) {
  document.body.dataset.pane = name;
  for (const button of $("panes").children) button.ariaPressed = button.value === name;
  if (view) draw(drawPrompt); // a hidden pane cannot scroll to the chosen call
}

function showStatus(kind, text) {
  $("status").className = kind;
  if ($("status").textContent !== text) $("status").textContent = text;
}

async function poll() {
  let before;
  try {
    const latest = await call("agent");
    [before, agent] = [agent, latest]; // only now: another check may have ended meanwhile
  } catch (error) {
    if (error.status !== 401) return showStatus("down", "The server does not answer");
    return $("login").open || $("login").showModal();
  }
  $("login").close();
  const edition = agent.version > 1 ? ` · version ${agent.version}` : "";
  showStatus(agent.problems.length ? "down" : "up", (agent.file ?? "running") + edition);
  if (view && withPerson()) await listen(view);
  if (JSON.stringify(agent) === JSON.stringify(before)) return;
  $("name").textContent = agent.name;
  document.title = `${agent.name} · Cuecard`;
  fill(
    $("problems"),
    agent.problems.length && h("b", "This edit cannot be used. The last good version keeps running."),
    agent.problems.map((p) => h("p", h("code", `${p.file}:${p.line}:${p.column}`), p.message)),
  );
  if (!view) return openAddress();
  if (agent.version !== before.version && !view.running) view.chosen = null;
  await preview(view, agent.topics.some(({ name }) => name === view.topic) ? view.topic : null);
}

function openAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  return open(given.get("session") || view?.id || newId(), given.get("user"));
}

/** Handles an event, and shows a failure in the chat. */
function on(target, name, handle) {
  target.addEventListener(name, async (event) => {
    if (name === "submit") event.preventDefault();
    try {
      await handle(event);
    } catch (error) {
      view?.notes.push({ kind: "error", text: error.message });
      if (view) draw(drawChat);
    }
  });
}

on($("composer"), "submit", ({ submitter }) => {
  const text = $("message").value;
  if (!view) return;
  if (view.running) return submitter && view.running.abort();
  if (!text.trim()) return;
  $("message").value = "";
  return withPerson() ? actAsPerson({ text }) : takeTurn({ messages: text });
});

on($("message"), "keydown", (event) => {
  if (event.key === "Escape") view.running?.abort();
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
});

on($("calls"), "keydown", (event) => {
  const chips = [...$("calls").children];
  const at = chips.indexOf(event.target);
  const chip = chips[{ ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: chips.length - 1 }[event.key]];
  if (!chip) return;
  event.preventDefault();
  chip.focus();
  chip.click();
});

on($("set"), "submit", ({ target }) => {
  const { key, value } = Object.fromEntries(new FormData(target));
  view.pending[key.trim()] = readValue(value);
  target.reset();
  view.chosen = null;
  return preview(view, view.topic);
});

/** JSON if it is, except that a number must read back the same: 1.10 stays text. */
function readValue(text) {
  try {
    const value = JSON.parse(text);
    return typeof value === "number" && String(value) !== text ? text : value;
  } catch {
    return text;
  }
}

function begin(id, user) {
  $("sessions").close();
  showPane("chat");
  $("message").focus();
  return open(id, user);
}

on($("new"), "click", () => begin(newId()));
on($("as-user"), "submit", ({ target }) => begin(newId(), target.user.value.trim()));

on($("browse"), "click", async () => {
  const row = ({ id, user_id: user, title, turns, updated_at: updated }) => {
    const when = new Date(updated * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
    const facts = [when, count(turns, "turn"), user].filter(Boolean).join(" · ");
    const attributes = { "aria-current": id === view.id && user === (view.user ?? null), onclick: () => begin(id, user) };
    return h("li", h("button", attributes, h("b", title || id), h("small", facts)));
  };
  const listed = await call("sessions");
  fill($("list"), listed.length ? listed.map(row) : h("li.empty", "No session is stored yet."));
  $("sessions").showModal();
});

on($("save"), "click", async () => {
  const { text, warning } = await call(address(view, "/scenario"), {});
  const href = URL.createObjectURL(new Blob([text], { type: "application/yaml" }));
  const download = `${view.id}.scenario.yaml`;
  h("a", { href, download }).click();
  URL.revokeObjectURL(href);
  const saved = `Saved as ${download}. Run it with cuecard test. ${warning}`;
  view.notes = [{ kind: warning ? "warning" : "", text: saved }];
  draw(drawChat);
});

on($("login"), "submit", async ({ target }) => {
  setToken(target.token.value);
  target.reset();
  await poll();
  if ($("login").open) $("login-title").textContent = "That token was not accepted";
});

on($("panes"), "click", ({ target }) => target.value && showPane(target.value));

on(window, "hashchange", async () => {
  takeToken();
  await poll();
  if (agent) await openAddress();
});

takeToken();
for (;;) {
  await poll();
  await new Promise((resolve) => setTimeout(resolve, POLL));
}
