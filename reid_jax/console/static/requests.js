// Talking to the server. Every request is safe to send again, so one with no reply is.

const PAUSES = [300, 1000, 3000]; // Milliseconds, before each further try.
const PATIENCE = 20_000;

export class NoReply extends Error {
  message = "The server did not answer. The page will catch up when it does.";
}

const randomHex = (bytes) =>
  [...crypto.getRandomValues(new Uint8Array(bytes))].map((n) => n.toString(16).padStart(2, "0")).join("");

export const operator = () => (localStorage.operator ||= `Operator ${randomHex(3)}`);
export const signed = (fields) => ({ ...fields, operator: operator(), key: randomHex(12) });

export function formOf(fields) {
  const form = new FormData();
  for (const [name, value] of Object.entries(fields)) form.append(name, value);
  return form;
}

// `body` is a FormData, or else is sent as JSON.
export async function request(path, { body, method = body ? "POST" : "GET", pauses = PAUSES, keepalive } = {}) {
  const isForm = body instanceof FormData;
  const content = body && !isForm ? { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } } : { body };
  let response, reply;
  try {
    const signal = AbortSignal.timeout(PATIENCE * (isForm ? 6 : 1));
    response = await fetch(`api/${path}`, { method, keepalive, signal, ...content });
    reply = await (response.headers.get("Content-Type")?.startsWith("image/") ? response.blob() : response.json());
  } catch {
    if (!pauses.length) throw new NoReply();
    await new Promise((resolve) => setTimeout(resolve, pauses[0]));
    return request(path, { body, method, pauses: pauses.slice(1) });
  }
  if (!response.ok) throw Object.assign(new Error(reply.detail), { status: response.status });
  return reply;
}
