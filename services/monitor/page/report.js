"use strict";

const REFRESH_MS = 5000;
let data = JSON.parse(document.getElementById("data").textContent);
let chosenStep = null; // Of the example on show; null follows the newest.
let reachable = true;

// Strings become text nodes, so nothing in the data is ever read as HTML.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}
const el = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const shape = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const color = (index) => `var(--c${index % 6})`;
const last = (series) => series?.last;
const hasRewards = (job) => job.method === "grpo" || "frac_unscored" in job.steps;
const percent = (share) => `${Math.round(100 * share)}%`;
const badge = (state) => el("span", { class: `badge ${state}` }, state);
const card = (title, ...children) => el("section", { class: "card" }, el("h2", {}, title), ...children);
const row = (kind, ...children) => el("div", { class: `row ${kind}` }, ...children);

function number(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size >= 1e5) return value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
  if (size >= 100) return Math.round(value).toLocaleString("en");
  if (size > 0 && size < 1e-3) return Number(value.toPrecision(2)).toExponential();
  return String(Number(value.toPrecision(3)));
}

function duration(seconds) {
  if (seconds == null) return "–";
  if (seconds < 1) return `${number(seconds * 1000)} ms`;
  if (seconds < 120) return `${number(seconds)} s`;
  return seconds < 7200 ? `${number(seconds / 60)} min` : `${number(seconds / 3600)} h`;
}

const bytes = (count) => (count ? `${number(count / 2 ** 30)} GiB` : "–");

function bar(shares, kind = "") {
  const part = (share, i) => share > 0 && el("span", { style: `width:${100 * share}%;background:${color(i)}` });
  return el("div", { class: `bar ${kind}` }, shares.map(part));
}

const key = (index, name, value) =>
  el("span", {}, el("i", { style: `background:${color(index)}` }), name, " ", el("b", {}, value));

function table(headings, rows) {
  const line = (tag, cells) => el("tr", {}, cells.map((cell) => el(tag, {}, cell)));
  return el("table", {}, line("th", headings), rows.map((cells) => line("td", cells)));
}

// The multiples of 1, 2 or 5 times a power of ten that cover low to high in about `count` parts.
function ticks(low, high, count, leastGap = 0) {
  const rough = Math.max((high - low) / count, leastGap);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.floor(low / gap);
  return Array.from({ length: Math.ceil(high / gap) - first + 1 }, (_, i) => (first + i) * gap);
}

// A centred moving mean.
function smoothed(values) {
  const reach = Math.floor(values.length / 25);
  return values.map((_, i) => {
    const near = values.slice(Math.max(0, i - reach), i + reach + 1);
    return near.reduce((sum, value) => sum + value) / near.length;
  });
}

function plot(svg, legend, curves, height) {
  const width = svg.clientWidth, left = 46, right = width - 10, top = 8, bottom = height - 20;
  const values = curves.flatMap((curve) => curve.values), steps = curves.flatMap((curve) => curve.steps);
  let low = Math.min(...values), high = Math.max(...values);
  if (high - low <= 1e-3 * Math.abs(high)) [low, high] = high ? [Math.min(0, 2 * high), Math.max(0, 2 * high)] : [0, 1];
  const levels = ticks(low, high, height / 45), end = Math.max(...steps, 1);
  const x = (step) => left + ((right - left) * step) / end;
  const y = (value) => bottom - ((bottom - top) * (value - levels[0])) / (levels.at(-1) - levels[0]);

  for (const level of levels) {
    svg.append(
      shape("line", { x1: left, x2: right, y1: y(level), y2: y(level) }),
      shape("text", { x: left - 6, y: y(level) + 4, "text-anchor": "end" }, number(level)));
  }
  for (const step of ticks(0, end, width / 80, 1).filter((step) => step <= end)) {
    svg.append(shape("text", { x: x(step), y: height - 4, "text-anchor": "middle" }, number(step)));
  }
  curves.forEach((curve, index) => {
    const line = (heights, opacity) => {
      const points = heights.map((value, i) => `${x(curve.steps[i])},${y(value)}`).join(" ");
      svg.append(shape("polyline", { points, opacity, style: `stroke:${color(index)}`, "stroke-dasharray": index < 6 ? "none" : "5 4" }));
    };
    const dense = curve.values.length >= 25;
    line(curve.values, dense ? 0.25 : 1);
    if (dense) return line(smoothed(curve.values), 1);
    curve.values.forEach((value, i) =>
      svg.append(shape("circle", { cx: x(curve.steps[i]), cy: y(value), r: 2.5, style: `fill:${color(index)}` })));
  });

  const cursor = shape("line", { class: "cursor", y1: top, y2: bottom, visibility: "hidden" });
  svg.append(cursor);
  const nearest = (curve, step) =>
    curve.steps.reduce((best, at, i) => (Math.abs(at - step) < Math.abs(curve.steps[best] - step) ? i : best), 0);
  svg.onpointerleave = () => {
    cursor.setAttribute("visibility", "hidden");
    legend.replaceChildren(...curves.map((curve, i) => key(i, curve.name, number(curve.last))));
  };
  svg.onpointermove = (event) => {
    const pointed = ((event.clientX - svg.getBoundingClientRect().left - left) / (right - left)) * end;
    const step = curves[0].steps[nearest(curves[0], pointed)];
    fill(cursor, { x1: x(step), x2: x(step), visibility: "visible" }, []);
    legend.replaceChildren(
      ...curves.map((curve, i) => key(i, curve.name, number(curve.values[nearest(curve, step)]))),
      el("span", {}, `at step ${Math.round(step)}`));
  };
  svg.onpointerleave();
}

let plots = []; // Drawn once their cards are in the page and have a width.

// `named` is a list of [name, series]. Gives nothing if none of them has a value.
function chart(title, named, height = 130) {
  const curves = named.filter(([, series]) => series?.values.length).map(([name, series]) => ({ name, ...series }));
  if (!curves.length) return null;
  const svg = shape("svg", { height, role: "img", "aria-label": `${title} by step` });
  const legend = el("div", { class: "legend" });
  plots.push(() => plot(svg, legend, curves, height));
  return card(title, legend, svg);
}

// The series whose names match, each named by what the pattern captures.
const matching = (all, pattern) =>
  Object.entries(all).filter(([name]) => pattern.test(name)).map(([name, series]) => [name.match(pattern)[1], series]);

function tiles(job) {
  const tile = (name, figure, note, ...more) =>
    el("div", { class: "card" }, el("p", { class: "soft" }, name),
      el("p", { class: "figure" }, figure, " ", el("small", {}, note)), ...more);
  const from = (series) => series?.values.length > 1 && `from ${number(series.values[0])}`;
  const { reward, loss, step_time: stepTime, tokens_per_second: speed } = job.steps;
  const left = job.state === "running" && stepTime && job.total_steps > job.step;
  return row("tiles",
    tile("Step", number(job.step), job.total_steps > 0 && `of ${number(job.total_steps)}`,
      job.total_steps > 0 && bar([job.step / job.total_steps])),
    hasRewards(job) ? tile("Reward", number(last(reward)), from(reward)) : tile("Loss", number(last(loss)), from(loss)),
    job.evaluations.loss && tile("Held-out loss", number(last(job.evaluations.loss)), from(job.evaluations.loss)),
    job.evaluations.reward && tile("Held-out reward", number(last(job.evaluations.reward)), from(job.evaluations.reward)),
    tile("Step time", duration(last(stepTime))),
    tile("Tokens a second", number(last(speed))),
    left ? tile("Time left", duration((stepTime.sum / job.step) * (job.total_steps - job.step)))
      : tile("Time in steps", duration(stepTime?.sum)));
}

function timeSpent(steps) {
  const sum = (name) => steps[name]?.sum ?? 0;
  const parts = [
    ["Waiting for rollouts", sum("time/rollout")],
    ["Learning", sum("time/learn") - sum("time/all_reduce")],
    ["All-reduce", sum("time/all_reduce")],
    ["Sending the adapter", sum("time/sync")],
    ["Other", Math.max(0, sum("step_time") - sum("time/rollout") - sum("time/learn") - sum("time/sync"))],
  ];
  const total = parts.reduce((all, [, seconds]) => all + seconds, 0);
  return total > 0 && card("Where the learner's time goes",
    bar(parts.map(([, seconds]) => seconds / total), "tall"),
    el("div", { class: "legend" }, parts.map(([name, seconds], i) => key(i, name, percent(seconds / total)))));
}

function curves({ steps, evaluations, method }) {
  const of = (names) => Object.entries(names).map(([label, name]) => [label, steps[name]]);
  const byFunction = matching(steps, /^rewards\/([^/]+)\/mean$/);
  return [
    row("large",
      method === "sft" && chart("Loss", [["training", steps.loss], ["held-out", evaluations.loss]], 210),
      steps.teacher_kl && chart("KL divergence from the teacher", [["training", steps.teacher_kl], ["held-out", evaluations.loss]], 210),
      chart("Reward", [["training", steps.reward], ["held-out", evaluations.reward]], 210),
      byFunction.length > 1 && chart("Reward by function", byFunction, 210),
      chart("Held-out pass rate", matching(evaluations, /^(pass@\d+)$/), 210)),
    timeSpent(steps),
    row("small",
      chart("Flat groups", of({ flat: "frac_reward_zero_std", unscored: "frac_unscored" })),
      chart("Completion length", of({ mean: "completions/mean_length", longest: "completions/max_length" })),
      chart("Episodes", of({ turns: "episodes/turns", calls: "tools/call_frequency" })),
      chart("Why episodes ended", matching(steps, /^episodes\/ended\/(.+)$/)),
      chart("Failed tool calls", of({ share: "tools/failure_frequency" })),
      chart("Seconds in tools", of({ "an episode": "tools/seconds" })),
      chart("Entropy", of({ nats: "entropy" })),
      chart("Gradient norm", of({ "before clipping": "grad_norm" })),
      chart("Log-prob gap", of({ "learner against sampler": "logprob_gap" })),
      chart("Clipping", of({ tokens: "clip_ratio/region_mean", "cut off": "completions/clipped_ratio" })),
      chart("Staleness", of({ mean: "staleness/mean", most: "staleness/max" })),
      chart("Seconds a step", of({ all: "step_time", learning: "time/learn" })),
      chart("KL divergence", of({ "from the reference": "kl" })),
      matching(steps, /^rewards\/([^/]+\/metrics\/.+)$/).slice(0, 12)
        .map(([name, series]) => chart(name.replace("/metrics/", ": "), [["mean", series]]))),
  ];
}

// An episode turn by turn, or else the one completion.
const completion = ({ text, turns, ended }) => !ended ? el("pre", {}, text)
  : el("div", { class: "episode" },
    turns.map((turn) => el("div", {}, el("span", { class: "soft" }, turn.role), el("pre", {}, turn.text))),
    el("p", { class: "soft" }, `ended by ${ended.replace("_", " ")}`));

function examples(job) {
  if (!job.examples.length) {
    return !job.log_completions && job.method !== "sft" && card("Completions", el("p", { class: "soft" }, "Set log_completions: true to see samples here."));
  }
  const shown = job.examples.find((example) => example.step === chosenStep) ?? job.examples.at(-1);
  const button = (example) => {
    const node = el("button", { "aria-pressed": example === shown }, `step ${example.step}`);
    node.onclick = () => {
      chosenStep = example === job.examples.at(-1) ? null : example.step;
      draw();
    };
    return node;
  };
  const best = shown.completions.slice().sort((a, b) => b.advantage - a.advantage);
  const lines = best.map(({ reward, advantage, ...sample }) => [
    reward == null ? "unscored" : number(reward),
    el("span", { class: advantage > 0 ? "up" : advantage < 0 ? "down" : "" }, advantage > 0 && "+", number(advantage)),
    completion(sample),
  ]);
  const firstColumn = hasRewards(job) ? 0 : 2;
  return fill(card(`Completions of row ${shown.row}`, el("div", {}, job.examples.map(button)),
    el("pre", { class: "prompt" }, shown.prompt),
    table(["Reward", "Advantage", "Text"].slice(firstColumn), lines.map((cells) => cells.slice(firstColumn)))), { id: "examples" }, []);
}

function worstHeldOut({ worst_held_out: worst }) {
  if (!worst.length) return false;
  const lines = worst.map(({ row, prompt, completions }) => {
    const { reward, ...sample } = completions.reduce((a, b) => ((b.reward ?? Infinity) < (a.reward ?? Infinity) ? b : a));
    return [row, reward == null ? "unscored" : number(reward), el("pre", {}, prompt), completion(sample)];
  });
  const title = `Worst held-out rows at step ${worst[0].step}`;
  return fill(card(title, table(["Row", "Reward", "Prompt", "Completion"], lines)), { id: "worst" }, []);
}

function processes({ ranks, workers }) {
  return row("large",
    ranks.length > 0 && card("Learner ranks", table(
      ["Rank", "Device", "Tokens", "Computing", "Waiting", "Host", "GPU"],
      ranks.map((r) => [r.rank, r.device, number(r.tokens), duration(r.compute_seconds), duration(r.wait_seconds),
        bytes(r.host_bytes), bytes(r.gpu_bytes)]))),
    workers.length > 0 && card("Rollout workers", table(
      ["Name", "Device", "Adapter", "Decoding", "Cache", "Tokens", "Host", "GPU"],
      workers.map((w) => [w.name, w.device, w.policy_version < 0 ? "–" : w.policy_version, w.decoding,
        percent(w.cache_use), number(w.generated_tokens), bytes(w.host_bytes), bytes(w.gpu_bytes)]))));
}

const MOST_COMPARED = 12;

// The chosen job's sweep, or else the jobs that are running.
function comparison({ job, jobs, chosen }) {
  const sweep = jobs.find((j) => j.id === (chosen ?? job?.id))?.sweep;
  const score = ({ best }) => (!best ? -Number.MAX_VALUE : best.of === "loss" ? -best.value : best.value);
  const compared = jobs.filter((j) => (sweep ? j.sweep === sweep : j.state === "running" || j.id === chosen))
    .sort((a, b) => score(b) - score(a)).slice(0, MOST_COMPARED);
  const named = (curve) => compared.map((j) => [j.name || j.id, j[curve]]);
  const title = sweep || "Running jobs";
  return compared.length > (job ? 1 : 0) && fill(row("large",
    chart(`${title}: training`, named("training"), 210),
    chart(`${title}: held-out`, named("held_out"), 210)), { id: "comparison" }, []);
}

function queue({ jobs }) {
  const link = (j) => el("a", { href: `?job=${encodeURIComponent(j.id)}` }, j.name ? `${j.id} (${j.name})` : j.id);
  const best = (j) => (j.best ? `${j.best.of} ${number(j.best.value)} at step ${j.best.step}` : "–");
  return jobs.length > 0 && card("Jobs", table(["Id", "User", "Model", "State", "Step", "Best held-out"],
    jobs.map((j) => [link(j), j.user, j.model, badge(j.state), j.total_steps ? `${j.step} of ${j.total_steps}` : "–", best(j)])));
}

function heading({ job, chosen, live, role, health, phase }) {
  const training = () => job.method === "sft" ? [`${job.prompts_per_step} rows a step`, "supervised"]
    : [`${job.prompts_per_step} prompts × ${job.num_generations} samples`, `${job.loss_type} loss`];
  const about = job
    ? [job.id, ...training(), `LoRA rank ${job.lora_rank}`]
    : [chosen ? `${chosen} has not run lately. Its output folder has its report.` : role === "leader" ? "No job has run yet." : "The leader's page shows the job."];
  return el("header", {},
    el("h1", {}, el("b", {}, "Cohort"), job ? job.model.split("/").filter(Boolean).at(-1) : role),
    job && badge(job.state),
    live && (!reachable ? badge("unreachable") : badge(health === "ready" && phase ? phase : health)),
    el("p", { class: "soft" }, about.filter(Boolean).join(" · ")));
}

function draw() {
  const { job } = data, scroll = scrollY;
  const notice = (kind, text) => el("div", { class: `card notice ${kind}` }, text);
  document.title = job ? `Cohort · step ${job.step}` : "Cohort";
  plots = [];
  document.querySelector("main").replaceWith(el("main", {},
    heading(data),
    job && [job.error && notice("failed", job.error), ...job.warnings.map((text) => notice("warning", text))],
    job && tiles(job),
    comparison(data),
    job && [...curves(job), examples(job), worstHeldOut(job)],
    processes(data),
    queue(data),
    el("footer", {}, `Cohort ${data.version} · ${data.live ? "updated" : "saved"} ${new Date(data.time * 1000).toLocaleString()}`)));
  for (const drawPlot of plots) drawPlot();
  scrollTo(0, scroll);
}

async function refresh() {
  // Redrawing would take away a selection, or the place in a long completion.
  if (!document.hidden && getSelection().isCollapsed && !document.querySelector("pre:hover")) {
    try {
      // fetch refuses an address with a login in it, which a relative one would inherit.
      const address = location.origin + location.pathname + "report.json" + location.search;
      data = await (await fetch(address, { signal: AbortSignal.timeout(2 * REFRESH_MS) })).json();
      reachable = true;
    } catch {
      reachable = false;
    }
    draw();
  }
  setTimeout(refresh, REFRESH_MS);
}

draw();
addEventListener("resize", draw);
if (data.live && location.protocol.startsWith("http")) setTimeout(refresh, REFRESH_MS);
