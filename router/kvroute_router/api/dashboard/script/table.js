// A live table. A row stays the same element for as long as its key is shown, and while held it stays in place.

class Table {
  // A column has a `title`, a `width` and a `cell`, which takes an item. It may be `numeric`, or have a `sort`.
  // On a phone each row is a small grid, in which a `wide` column takes two places, or the "whole" width.
  // `whenEmpty` is what a table with no rows says. Without it, the whole card is hidden.
  constructor(id, { key, columns, whenEmpty = null, onSort = null }) {
    Object.assign(this, { key, columns, whenEmpty, rows: new Map(), table: $(id) });
    this.section = this.table.closest("section");
    this.card = this.table.closest(".card");
    this.heldNote = el("span.pill.warning.held-note");
    this.remark = el("p.remark");
    this.box = el("div.scroll");
    // The reader has asked for other rows, so the next ones replace even those that are held.
    this.wantsOtherRows = false;
    this.card.querySelector("h2").append(this.heldNote);
    this.table.replaceWith(this.box, this.remark);
    this.box.append(this.table);
    this.headings = columns.map((column) => this.heading(column, onSort));
    this.body = el("tbody");
    this.table.append(el("thead", el("tr", ...this.headings)), this.body);
    this.body.onkeydown = (event) => this.onKey(event);
    this.body.addEventListener("focusin", (event) => this.makeTabStop(event.target.closest("tr")));
  }

  heading(column, onSort) {
    const label = column.sort ? button("button", column.title, () => onSort(column)) : column.title;
    const cell = Object.assign(el(column.numeric ? "th.number" : "th", label), { scope: "col" });
    cell.style.width = `${column.width}px`;
    cell.classList.toggle("sortable", Boolean(column.sort));
    return cell;
  }

  showSort(sort, descending) {
    const direction = descending ? "descending" : "ascending";
    this.columns.forEach((column, at) => (this.headings[at].ariaSort = column.sort === sort ? direction : null));
  }

  // `others` are fresh values for rows that are held, though they are no longer among `items`.
  // `absent` gives what to show for a held row that is in neither.
  // `total` is how many there are, if `items` are only the first.
  show(items, { others = [], absent = (item) => item, total = 0 } = {}) {
    const keys = items.map(this.key);
    if (this.wantsOtherRows) {
      letGo(this.section);
      this.box.scrollTop = 0;
    }
    if (this.wantsOtherRows || !isHeld(this.section)) this.arrange(keys);
    this.wantsOtherRows = false;
    const fresh = new Map([...others, ...items].map((item) => [this.key(item), item]));
    for (const [key, row] of this.rows) {
      row.item = fresh.get(key) ?? absent(row.item);
      row.classList.toggle("left", !fresh.has(key));
      this.fillRow(row);
    }
    this.makeTabStop(this.tabStop?.isConnected ? this.tabStop : this.body.rows[0]);
    const shown = [...this.rows.keys()];
    const isBehind = keys.length !== shown.length || keys.some((key, at) => key !== shown[at]);
    const unseen = keys.filter((key) => !this.rows.has(key)).length;
    fill(this.heldNote, isBehind && `Held while in use: ${unseen ? `${unseen} new` : "list has changed"}`);
    this.card.hidden = !shown.length && this.whenEmpty === null;
    const part = total > items.length && `The first ${count(items.length)} of ${count(total)}. `;
    const hint = this.box.scrollWidth > this.box.clientWidth && "Scroll sideways for more columns →";
    fill(this.remark, ...(shown.length ? [part, hint] : [this.whenEmpty]));
  }

  arrange(keys) {
    const newRow = () => el("tr", ...this.columns.map((column) => labelledCell(column)));
    this.rows = new Map(keys.map((key) => [key, this.rows.get(key) ?? newRow()]));
    const rows = [...this.rows.values()];
    const isSame = rows.length === this.body.rows.length && rows.every((row, at) => row === this.body.rows[at]);
    if (!isSame) this.body.replaceChildren(...rows);
  }

  fillRow(row) {
    this.columns.forEach((column, at) => {
      const [cell, content] = [row.cells[at], column.cell(row.item)];
      const hadFocus = cell.contains(document.activeElement);
      if (content instanceof HTMLButtonElement) content.tabIndex = row === this.tabStop ? 0 : -1;
      fill(cell, content);
      if (hadFocus) cell.querySelector("button")?.focus({ preventScroll: true });
    });
  }

  // Tab passes through one row, and the arrow keys choose which.
  makeTabStop(row) {
    for (const each of this.tabStop?.querySelectorAll("button") ?? []) each.tabIndex = -1;
    for (const each of row?.querySelectorAll("button") ?? []) each.tabIndex = 0;
    this.tabStop = row;
  }

  onKey(event) {
    const cell = event.target.closest("td");
    const [at, rows] = [cell.parentElement.sectionRowIndex, this.body.rows];
    const next = { ArrowUp: at - 1, ArrowDown: at + 1, Home: 0, End: rows.length - 1 }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    (rows[next]?.cells[cell.cellIndex].querySelector("button") ?? rows[next]?.querySelector("button"))?.focus();
  }
}

function labelledCell({ title, numeric, wide }, ...content) {
  const cell = el(numeric ? "td.number" : "td", ...content);
  cell.dataset.label = title;
  if (wide) cell.classList.add(wide === "whole" ? "whole" : "wide");
  return cell;
}

const numberColumn = (title, width, value, sort) => ({ title, width, sort, numeric: true, cell: value });
