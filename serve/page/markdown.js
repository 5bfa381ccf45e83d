// The Markdown that models write. Images are not loaded: their URLs could carry the talk away.
import { make } from "./dom.js";

const FENCE = /^\s*(`{3,}|~{3,})/;
const HEADING = /^(#{1,6})\s+(.*)/;
const RULE = /^\s*([-*_])\1{2,}\s*$/;
const QUOTE = /^\s*> ?/;
const ITEM = /^(\s*)([-*+]|\d{1,9}[.)])\s+/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[\s|:-]+$/;
const INLINE =
  /`([^`\n]+)`|\*\*(?=\S)(.{1,500}?)\*\*|(?<![\w*])([*_])(?=[^\s*_])([^*\n]{1,500}?)(?<=\S)\3(?![\w*])|!?\[([^\][\n]{1,200})\]\((https?:\/\/[^\s)]{1,2000})\)/g;
const DEEPEST = 8;

export function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

function blocks(lines, depth) {
  if (depth > DEEPEST) return [make("p", {}, lines.join("\n"))];
  const found = [];
  let at = 0;
  const takeWhile = (belongs) => {
    const start = at;
    while (at < lines.length && belongs(lines[at], at)) at++;
    return lines.slice(start, at);
  };
  const startsTable = (index) => lines[index].includes("|") && TABLE_RULE.test(lines[index + 1] ?? "");
  const isProse = (line, index) =>
    line.trim() && !startsTable(index) && ![FENCE, HEADING, RULE, QUOTE, ITEM].some((kind) => kind.test(line));

  while (at < lines.length) {
    const line = lines[at];
    if (!line.trim()) {
      at++;
    } else if (FENCE.test(line)) {
      at++;
      const code = takeWhile((next) => !next.trim().startsWith(line.match(FENCE)[1]));
      found.push(make("pre", { tabIndex: 0 }, make("code", {}, code.join("\n"))));
      at++;
    } else if (HEADING.test(line)) {
      const [, marks, title] = lines[at++].match(HEADING);
      found.push(make(`h${Math.min(marks.length + 2, 6)}`, {}, inline(title)));
    } else if (RULE.test(line)) {
      found.push(make("hr"));
      at++;
    } else if (QUOTE.test(line)) {
      const quoted = takeWhile((next) => QUOTE.test(next)).map((each) => each.replace(QUOTE, ""));
      found.push(make("blockquote", {}, blocks(quoted, depth + 1)));
    } else if (ITEM.test(line)) {
      const isNumbered = (item) => /\d/.test(item.match(ITEM)[2]);
      const numbered = isNumbered(line);
      const list = make(numbered ? "ol" : "ul", numbered ? { start: parseInt(line, 10) } : {});
      while (ITEM.test(lines[at] ?? "") && isNumbered(lines[at]) === numbered) {
        const [marker, indent] = lines[at].match(ITEM);
        const first = lines[at++].slice(marker.length);
        const rest = takeWhile((next) => !next.trim() || next.search(/\S/) > indent.length);
        const inner = rest.map((each) => each.slice(Math.min(marker.length, each.search(/\S|$/))));
        list.append(make("li", {}, blocks([first, ...inner], depth + 1)));
      }
      found.push(list);
    } else if (startsTable(at)) {
      const [head, , ...body] = takeWhile((next) => next.includes("|"));
      found.push(make("table", {}, row(head, "th"), body.map((each) => row(each, "td"))));
    } else {
      found.push(make("p", {}, inline(takeWhile(isProse).join("\n"))));
    }
  }
  return found;
}

function row(line, tag) {
  const cells = line.trim().replace(/^\||\|$/g, "").split("|");
  return make("tr", {}, cells.map((cell) => make(tag, {}, inline(cell.trim()))));
}

function inline(text) {
  const parts = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    const [whole, code, strong, , emphasis, label, href] = match;
    parts.push(text.slice(end, match.index));
    if (code) parts.push(make("code", {}, code));
    else if (strong) parts.push(make("strong", {}, inline(strong)));
    else if (emphasis) parts.push(make("em", {}, emphasis));
    else parts.push(make("a", { href, title: href, target: "_blank", rel: "noreferrer" }, label));
    end = match.index + whole.length;
  }
  return [...parts, text.slice(end)];
}
