// Calls the server. The token comes in the link's fragment, which a browser never sends.

const STORED = `cuecard token ${location.pathname}`;
const DOWN = "The server does not answer.";

export const setToken = (token) => sessionStorage.setItem(STORED, token.trim());

/** An address with a query. Values that are empty are left out. */
export const at = (path, query) =>
  `${path}?${new URLSearchParams(Object.entries(query).filter(([, value]) => value))}`;

async function request(path, body, signal) {
  const token = (sessionStorage.getItem(STORED) ?? "").replace(/[^ -~]/g, "");
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { authorization: `Bearer ${token}`, "content-type": "application/json" },
    body: body && JSON.stringify(body),
    credentials: "omit",
    signal,
  }).catch(() => Promise.reject(new Error(DOWN)));
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  const { status } = response;
  throw Object.assign(new Error(error?.message || `HTTP ${status}`), { status });
}

export const call = async (path, body, signal) => (await request(path, body, signal)).json();

/** The events of one turn. */
export async function* stream(path, body, signal) {
  const response = await request(path, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(() => ({ done: true }));
  let rest = "";
  for (let piece; !(piece = await read()).done;) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const event = JSON.parse(line.slice(5));
      if (event.type === "error") throw new Error(event.error.message || "The turn failed.");
      if (event.type === "done") return;
      yield event;
    }
  }
  throw new Error("The connection broke before the turn was done.");
}

export function download(name, text) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "application/yaml" }));
  link.download = name;
  link.click();
  URL.revokeObjectURL(link.href);
}
