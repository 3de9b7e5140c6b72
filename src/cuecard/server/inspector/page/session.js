// One session. `record`, `turns` and `calls` are the server's, and only a read changes them.
// What the server has not confirmed is kept apart, in `live`, `pending` and `draft`.

import { at, call, download, stream } from "./api.js";

const CALLS = 30; // read at one time
const PAUSE = 1000; // milliseconds before a question that took another's place can be answered

export class Session {
  record = null; // where it stands
  turns = [];
  calls = [];
  preview = { refused: {}, affected: {} };
  advice = null;

  live = null; // the request under way, and its events so far
  started = []; // model calls that were announced, and are not in `calls` yet
  pending = new Map(); // state for the next message
  draft = { text: "", status: null }; // with the status of the session when it was begun
  notes = [];

  shown = { pane: "latest" }; // or "call" with a number, "next" with a topic, "cache", "trial"
  edited = false; // the agent, since this session's last turn
  canDecide = true;

  #reads = Promise.resolve();
  #previews = 0;

  constructor(id, user, draw) {
    Object.assign(this, { id, user, draw });
  }

  address(path, query) {
    return at(path, { session_id: this.id, user_id: this.user, ...query });
  }

  /** Reads happen one after another, so that an older answer never replaces a newer one. */
  #inOrder(read) {
    const done = this.#reads.then(read);
    this.#reads = done.catch(() => {});
    return done;
  }

  /** Catches up with the server. During this page's own turn, its events do that. */
  async refresh() {
    if (await this.#inOrder(() => !this.live && this.#readRecord())) await this.#readRest();
  }

  /** With `ended`, this page's turn is over. If that was by a failure, it may still be storing. */
  async #readRecord(ended, settled) {
    const query = { since: this.turns.at(-1)?.turn, seen: this.record?.stamp, settled };
    const record = await call(this.address("inspector/session", query));
    if (!record.turns || (this.live && !ended)) return false;
    if (this.record?.created_at && record.created_at !== this.record.created_at) {
      Object.assign(this, { record: null, turns: [], calls: [] }); // it was deleted
      return this.#readRecord(ended, settled);
    }
    const [asked, asks] = [this.record?.approval, record.approval];
    if (asked && asks && JSON.stringify(asked) !== JSON.stringify(asks)) this.#pause();
    this.turns = [...this.turns.filter(({ turn }) => turn < query.since), ...record.turns];
    this.record = record;
    return true;
  }

  /** The second click of a double click must not answer a question that nobody has read. */
  #pause() {
    this.canDecide = false;
    setTimeout(() => {
      this.canDecide = true;
      this.draw();
    }, PAUSE);
  }

  async #readRest() {
    this.draw();
    await this.#readCalls(this.record.calls);
    await Promise.all([this.readPreview(), this.shown.pane === "cache" && this.readAdvice()]);
  }

  #readCalls(total) {
    return this.#inOrder(async () => {
      const last = this.calls.at(-1)?.call ?? 0;
      if (total > last) {
        const query = { before: total + 1, limit: Math.min(total - last, CALLS) };
        const page = await call(this.address("sessions/-/calls", query));
        if (page.length) this.calls = page[0].call === last + 1 ? [...this.calls, ...page] : page;
      }
      const known = this.calls.at(-1)?.call ?? 0;
      this.started = this.started.filter((one) => this.live && one.call > known);
      this.draw();
    });
  }

  readEarlierCalls() {
    return this.#inOrder(async () => {
      const query = { before: this.calls[0].call, limit: CALLS };
      this.calls = [...(await call(this.address("sessions/-/calls", query))), ...this.calls];
    });
  }

  readEarlierTurns() {
    return this.#inOrder(async () => {
      const { turns } = await call(
        this.address("inspector/session", { before: this.turns[0].turn }),
      );
      this.turns = [...turns, ...this.turns];
    });
  }

  async readPreview() {
    const [mine, topic] = [++this.#previews, this.shown.topic];
    const body = { state: this.#state(), agent: topic, edited: this.edited };
    const preview = await call(this.address("inspector/preview"), body);
    if (mine === this.#previews) this.preview = { ...preview, topic };
    this.draw();
  }

  async readAdvice() {
    this.advice = await call(this.address("inspector/advice"));
  }

  #state(entries = [...this.pending]) {
    return Object.fromEntries(entries.map(([key, { value }]) => [key, value]));
  }

  async show(shown) {
    this.shown = shown;
    this.draw();
    if (shown.pane === "next") await this.readPreview();
    if (shown.pane === "cache") await this.readAdvice();
  }

  async showCallOf(agent, turn) {
    while (this.calls[0]?.call > 1 && this.calls[0].turn >= turn) await this.readEarlierCalls();
    const found = [...this.calls, ...this.started].findLast(
      (c) => c.turn === turn && c.prompt.agent === agent,
    );
    if (found) await this.show({ pane: "call", number: found.call });
  }

  /** After an edit or a change of state: shows the next call of a topic that it affects. */
  async showEffects() {
    const before = this.shown;
    await this.readPreview();
    if (this.live || this.shown !== before || before.pane === "trial") return;
    const affected = Object.keys(this.preview.affected);
    const near = [before.topic, this.record?.active_agent].find((name) => affected.includes(name));
    await this.show({ pane: "next", topic: near ?? affected[0] ?? before.topic });
  }

  setDraft(text) {
    this.draft = { text, status: text ? (this.draft.status ?? this.record?.status) : null };
  }

  /** Sends the draft as whoever it was written as. The server refuses it if that no longer fits. */
  async send() {
    const { text, status } = this.draft;
    if (this.live || !this.record || !text.trim()) return;
    this.setDraft("");
    const taken = await ((status ?? this.record.status) === "human"
      ? this.#actAsPerson({ text })
      : this.#takeTurn({ messages: text, expect_status: "open" }));
    if (taken) return;
    const typed = this.draft.text;
    this.setDraft("");
    this.setDraft(typed ? `${text}\n${typed}` : text);
  }

  async decide(approved) {
    if (this.live || !this.canDecide) return;
    await this.#takeTurn({ approvals: { [this.record.approval.call_id]: approved } });
  }

  async handBack() {
    if (!this.live) await this.#actAsPerson({ hand_back: true });
  }

  stop() {
    this.live?.stop?.abort();
    this.shown.trial?.asking?.abort();
  }

  #begin(said, more) {
    this.notes = [];
    this.live = {
      said,
      rows: [],
      results: new Map(),
      changed: {},
      removed: [],
      taken: [],
      ...more,
    };
    this.draw();
    return this.live;
  }

  /** Puts the record in place of what was live. Gives whether it could be read. */
  async #end(failed) {
    const read = await this.#inOrder(() => this.#readRecord(true, failed)).then(
      () => true,
      () => false,
    );
    this.live = null;
    if (read) this.#readRest().catch(() => this.record && (this.record.stamp = null));
    else this.started = [];
    return read;
  }

  async #actAsPerson(body) {
    this.#begin(body.text && { kind: "person", tree: [["p", {}, body.text]] }, {
      turn: this.turns.at(-1)?.turn,
    });
    const error = await call(this.address("sessions/-/human"), body).then(
      () => null,
      (error) => error,
    );
    if (error) this.notes.push({ tone: "error", text: `Not sent. ${error.message}` });
    await this.#end();
    return !error;
  }

  /** Gives whether the session has the message. */
  async #takeTurn(body) {
    const [text, before] = [body.messages, this.record];
    const sent = [...this.pending].filter(([key]) => !Object.hasOwn(this.preview.refused, key));
    const stop = new AbortController();
    if (this.shown.pane !== "trial") this.shown = { pane: "latest" };
    this.edited = false;
    const live = this.#begin(text && { kind: "user", text }, {
      stop,
      turn: before.turn + Boolean(text),
    });
    let failure = null;
    try {
      const request = { ...body, state: this.#state(sent), trace: true };
      for await (const event of stream(this.address("sessions/-/turns"), request, stop.signal)) {
        live.heard = true;
        this.#hear(live, event);
        this.draw();
      }
    } catch (error) {
      failure = error;
    }
    this.draw();
    const isKnown = await this.#end(Boolean(failure));
    const rows = this.turns.filter(({ turn }) => turn >= live.turn).flatMap((turn) => turn.rows);
    const asked = rows.find((row) => row.kind === "user" && row.text === text);
    const reached =
      !failure ||
      (text ? asked : JSON.stringify(before.approval) !== JSON.stringify(this.record.approval));
    for (const [key, entry] of reached ? sent : []) {
      // Once stored, it must not undo what tools set. Only temp: keys go with every message.
      if (this.pending.get(key) === entry && !key.startsWith("temp:")) this.pending.delete(key);
    }
    if (
      failure &&
      !stop.signal.aborted &&
      !rows.some((row) => row.text?.includes(failure.message))
    ) {
      const unsure = !isKnown && live.heard && " What was stored shows when the server is back.";
      const start = reached || live.heard ? "" : "Not sent. ";
      this.notes.push({ tone: "error", text: `${start}${failure.message}${unsure || ""}` });
    }
    return !failure || Boolean(asked && !asked.unkept);
  }

  #hear(live, event) {
    const { agent, type } = event;
    const last = live.rows.at(-1);
    if (type === "text" && last?.agent === agent && last.kind === "agent") {
      last.tree[0][2] += event.content;
    } else if (type === "text") {
      live.rows.push({ kind: "agent", agent, tree: [["p", {}, event.content.trimStart()]] });
    } else if (type === "tool_call") {
      const { call_id: id, parent_call_id: inner } = event;
      live.rows.push({ ...event, kind: "tool", id, inner, isLive: true });
    } else if (type === "tool_result") {
      live.results.set(event.call_id, { status: event.status, result: event.result });
    } else if (type === "progress") {
      live.progress = event.text;
    } else if (type === "transfer") {
      live.speaker = event.to;
      if (event.kind !== "return") live.taken.push([agent, event.to]);
    } else if (type === "state") {
      Object.assign(live.changed, event.changed);
      live.removed = [...live.removed, ...event.removed].filter(
        (key) => !Object.hasOwn(event.changed, key),
      );
    } else if (type === "plan") {
      live.plan = event.items;
    } else if (type === "call_start" || type === "call") {
      this.#hearCall(live, event);
    } else if (type === "notice") {
      this.notes.push({ tone: "warning", text: event.message });
    } else if (type === "handover" && event.status === "unavailable") {
      this.notes.push({
        tone: "warning",
        text: "Nobody can take over. To be that person, serve the agent with --handover.",
      });
    }
  }

  #hearCall(live, { type, agent, record }) {
    const open = this.started.find((one) => one.running && one.branch === record.branch);
    live.speaker = agent;
    if (type === "call" && open) return Object.assign(open, record, { running: false });
    live.calls = (live.calls ?? this.record.calls) + 1;
    this.started.push({ ...record, call: live.calls, running: type === "call_start" });
    this.#readCalls(live.calls - 1).catch(() => {}); // for their changes; the turn's end tries again
  }

  /** Downloads the session, or one turn of it, as a scenario. Gives the note to show. */
  async save(body = {}) {
    const { text, warning } = await call(
      this.address(body.turn ? "inspector/case" : "sessions/-/scenario"),
      body,
    );
    const name = `${this.id}${body.turn ? `-turn-${body.turn}` : ""}.scenario.yaml`;
    const use = body.turn ? "Give it to cuecard compare with --on." : "Run it with cuecard test.";
    download(name, text);
    return { tone: warning && "warning", text: `Saved as ${name}. ${use} ${warning}` };
  }
}
