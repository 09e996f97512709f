// Draws the map of items. Where there are more items than squares, a square holds a run of them.
const MAX_SQUARES = 2500;
const MIN_PITCH = 11;
const MAX_PITCH = 26;
const PREFERRED_HEIGHT = 200;

const number = (value) => value.toLocaleString("en");

async function inflate(base64) {
  const packed = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

class ItemMap {
  constructor(section, cells) {
    this.canvas = section.querySelector("canvas");
    this.output = section.querySelector("output");
    this.button = section.querySelector("button");
    this.cells = cells;
    ({ states: this.states, causes: this.causes } = JSON.parse(this.canvas.dataset.key));
    this.failed = this.states.findIndex((state) => state.name === "failed");

    this.canvas.onpointermove = (event) => this.describe(this.runAt(event));
    this.canvas.onpointerleave = () => this.describe(null);
    this.canvas.onclick = (event) => this.zoom(this.runAt(event));
    this.button.onclick = () => this.show(0, cells.length);
    section.querySelector("input").oninput = ({ target: { valueAsNumber: index } }) =>
      this.describe(index in cells ? [index, index + 1] : null);
    addEventListener("resize", () => this.draw());
    matchMedia("(prefers-color-scheme: dark)").onchange = () => this.draw();
    this.show(0, cells.length);
  }

  show(start, stop) {
    Object.assign(this, { start, stop });
    this.perSquare = 1;
    for (let step = 0; (stop - start) / this.perSquare > MAX_SQUARES; step++) {
      this.perSquare *= [2, 2.5, 2][step % 3];
    }
    this.button.hidden = stop - start === this.cells.length;
    this.draw();
    this.describe(null);
  }

  zoom(run) {
    if (!run || this.perSquare === 1) return;
    const length = Math.max(this.perSquare, 1000);
    const start = run[0] - (run[0] % length);
    this.show(start, Math.min(start + length, this.cells.length));
  }

  runOf(square) {
    const first = this.start + square * this.perSquare;
    return first < this.stop ? [first, Math.min(first + this.perSquare, this.stop)] : null;
  }

  runAt({ offsetX, offsetY }) {
    const [column, row] = [offsetX, offsetY].map((offset) => Math.max(Math.floor(offset / this.pitch), 0));
    return column < this.columns ? this.runOf(row * this.columns + column) : null;
  }

  // Each state that occurs in the run, with its count.
  tally([first, stop]) {
    const counts = this.states.map(() => 0);
    for (const cell of this.cells.subarray(first, stop)) counts[cell < counts.length ? cell : this.failed]++;
    return this.states.map((state, code) => ({ ...state, count: counts[code] })).filter(({ count }) => count);
  }

  describe(run) {
    if (!run) {
      const hint = this.perSquare > 1 ? `${number(this.perSquare)} to a square. Click one to zoom in.` : "row by row.";
      this.output.textContent = `Items ${this.start} to ${this.stop - 1}, ${hint}`;
    } else if (run[1] - run[0] === 1) {
      const cause = this.causes[this.cells[run[0]] - this.states.length];
      this.output.textContent = `Item ${run[0]}: ${this.tally(run)[0].label}${cause ? `, ${cause}` : ""}`;
    } else {
      const counts = this.tally(run).map(({ count, label }) => `${number(count)} ${label}`);
      const offset = this.cells.subarray(...run).findIndex((cell) => cell >= this.states.length);
      const failure = offset < 0 ? "" : `. The first failure is item ${run[0] + offset}`;
      this.output.textContent = `Items ${run[0]} to ${run[1] - 1}: ${counts.join(", ")}${failure}`;
    }
  }

  draw() {
    const { canvas } = this;
    const width = canvas.clientWidth;
    const squares = Math.ceil((this.stop - this.start) / this.perSquare);
    const wanted = Math.min(Math.max(Math.sqrt((width * PREFERRED_HEIGHT) / squares), MIN_PITCH), MAX_PITCH);
    this.columns = Math.max(Math.round(width / wanted / 10) * 10, 10);
    this.pitch = width / this.columns;
    canvas.width = width * devicePixelRatio;
    canvas.height = Math.ceil(Math.ceil(squares / this.columns) * this.pitch * devicePixelRatio);
    const pen = canvas.getContext("2d");
    const [pitch, theme] = [this.pitch * devicePixelRatio, getComputedStyle(canvas)];
    const side = Math.round(pitch * 0.86);
    Object.assign(pen, { font: `${side * 0.8}px system-ui`, textAlign: "center", textBaseline: "middle" });
    for (let square = 0; square < squares; square++) {
      const place = [square % this.columns, Math.floor(square / this.columns)];
      paint(pen, theme, this.tally(this.runOf(square)), ...place.map((n) => Math.round(n * pitch)), side);
    }
    canvas.dataset.columns = this.columns;
  }
}

// A band for each state, as high as its share, but never too thin to see.
function paint(pen, theme, tally, x, y, side) {
  const total = tally.reduce((sum, { count }) => sum + count, 0);
  const least = side / 7;
  let top = y;
  for (const { name, count } of tally) {
    const height = least + ((side - least * tally.length) * count) / total;
    pen.fillStyle = theme.getPropertyValue(`--${name}`);
    pen.fillRect(x, top, side, height);
    top += height;
  }
  if (tally.length === 1) {
    pen.fillStyle = theme.getPropertyValue("--paper");
    pen.fillText(tally[0].mark, x + side / 2, y + side * 0.55);
  }
}

const section = document.getElementById("items");
const data = section.querySelector("canvas")?.dataset.cells;
if (data) new ItemMap(section, await inflate(data));
