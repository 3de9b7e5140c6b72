// Calls the server. The token comes in the link's fragment, which a browser never sends.

const STORED = `cuecard token ${location.pathname}`;

export const setToken = (token) => sessionStorage.setItem(STORED, token.trim());

/** Moves the token out of the address, so that a copied link does not carry it. */
export function takeToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return;
  setToken(token);
  history.replaceState(null, "", location.pathname);
}

async function request(path, body, signal) {
  const token = (sessionStorage.getItem(STORED) ?? "").replace(/[^ -~]/g, "");
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { authorization: `Bearer ${token}`, "content-type": "application/json" },
    body: body && JSON.stringify(body),
    credentials: "omit",
    signal,
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  const { status } = response;
  throw Object.assign(new Error(error?.message ?? `HTTP ${status}`), { status });
}

export const call = async (path, body) => (await request(path, body)).json();

/** The events of one turn. */
export async function* stream(path, body, signal) {
  const response = await request(path, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const event = JSON.parse(line.slice(5));
      if (event.type === "error") throw new Error(event.error.message);
      if (event.type === "done") return;
      yield event;
    }
  }
  throw new Error("The connection broke before the turn was done.");
}
