// Calls to the endpoint. Paths are relative, so the page works under any prefix.

async function call(path, body, signal) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(`v1/${path}`, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body, (_, value) => value?.toWellFormed?.() ?? value),
    headers,
    signal,
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(error?.message ?? response.statusText), { status: response.status });
}

export async function json(path, body) {
  return (await call(path, body)).json();
}

export function blankAnswer() {
  return { content: "", reasoning_content: "", sources: [], tool_runs: [], dropped_messages: 0 };
}

// Adds each chunk to `answer`, and calls `changed`.
export async function streamAnswer(body, answer, signal, changed) {
  const response = await call("chat/completions", { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const { error, choices, system_fingerprint } = JSON.parse(data);
      if (error) throw new Error(error.message);
      for (const name in blankAnswer()) {
        const more = choices[0].delta[name];
        if (more) answer[name] = Array.isArray(more) ? answer[name].concat(more) : answer[name] + more;
      }
      Object.assign(answer, { version: system_fingerprint, finish: choices[0].finish_reason });
    }
    changed();
  }
  throw new Error("The connection ended before the answer did.");
}
