// A `sentence` is an index into the columns that gallery.py wrote. Cards are created only when they are displayed.
const CARD_BATCH_SIZE = 24;
const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
const filterForm = getElement("filters");
const cardGrid = getElement("cards");
const showMoreButton = getElement("show-more");
const dialog = getElement("card-dialog");
const dialogContent = getElement("dialog-content");
const fields = [...filterForm.elements].filter((field) => field.name);
const getFieldValue = (field) => (field.type === "checkbox" ? String(Number(field.checked)) : field.value);
const defaultValues = new Map(fields.map((field) => [field, getFieldValue(field)]));

const sentences = [...data.texts.keys()];
// Search matches word prefixes, so every word gets a leading space. In scripts without spaces, every character does.
const WORD_BOUNDARY = /[\p{P}\s]+|(?=[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Thai}])/gu;
const normalizeForSearch = (text) => ` ${text.toLowerCase().replace(WORD_BOUNDARY, " ")}`;
const normalizedTexts = data.texts.map(normalizeForSearch);
// The keys are the values of the URL parameter `order`.
const sortKeys = {
  mixed: (sentence) => data.mixedRanks[sentence],
  image: (sentence) => data.imageIndices[sentence],
  surest: (sentence) => -data.runs[0].score[sentence],
  "least-sure": (sentence) => data.runs[0].score[sentence],
};
let matchingSentences = [];

function matchesOutcome(outcome, requested) {
  if (!requested) return true;
  return requested === "wrong" ? outcome !== "right" : outcome === requested;
}

function findMatchingSentences(filters) {
  const words = normalizeForSearch(filters.search).split(" ");
  const getSortKey = sortKeys[filters.order];
  return sentences
    .filter(
      (sentence) =>
        words.every((word) => normalizedTexts[sentence].includes(` ${word}`)) &&
        (!filters.split || data.splits[sentence] === filters.split) &&
        (!filters.kind || data.kinds[filters.kind][sentence]) &&
        (!filters.disagree || data.disagreements[sentence]) &&
        data.runs.every((run, runIndex) => matchesOutcome(run.outcome?.[sentence], filters[`outcome-${runIndex}`])),
    )
    .sort((first, second) => getSortKey(first) - getSortKey(second));
}

function addShape(svg, tag, attributes) {
  const shape = svg.appendChild(document.createElementNS(svg.namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
}

function addBox(svg, box, classNames) {
  if (!box) return;
  const [x, y, right, bottom] = box;
  addShape(svg, "rect", { x, y, width: right - x, height: bottom - y, class: `box ${classNames}` });
}

function drawImageWithBoxes(svg, sentence) {
  const imageIndex = data.imageIndices[sentence];
  const [width, height] = data.imageSizes[imageIndex];
  const href = data.thumbnails[imageIndex];
  svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
  if (href) addShape(svg, "image", { href, width, height, preserveAspectRatio: "none" });
  else addShape(svg, "rect", { width, height, class: "blank" });
  addBox(svg, data.trueBoxes?.[sentence], "truth");
  data.runs.forEach((run, runIndex) => {
    addBox(svg, run.relatedBox?.[sentence], `related run-${runIndex}`);
    addBox(svg, run.box[sentence], `predicted run-${runIndex}`);
  });
}

function createPredictionLine(run, runIndex, sentence) {
  const line = getElement("prediction-template").content.firstElementChild.cloneNode(true);
  const outcome = run.outcome?.[sentence];
  const metricNames = ["iou", "score", "present"].filter((name) => run[name]);
  line.classList.add(`run-${runIndex}`, outcome ?? "label");
  line.querySelector(".name").textContent = data.runNames[runIndex];
  line.querySelector(".outcome").textContent =
    data.outcomeTitles[outcome] ?? (run.label[sentence] && `Detected as ${run.label[sentence]}`);
  line.querySelector(".note").textContent = run.box[sentence]
    ? metricNames.map((name) => `${name === "iou" ? "IoU" : name} ${run[name][sentence].toFixed(2)}`).join(" · ")
    : "nothing detected";
  return line;
}

function createFigure(sentence) {
  const figure = getElement("card-template").content.firstElementChild.cloneNode(true);
  drawImageWithBoxes(figure.querySelector("svg"), sentence);
  figure.querySelector(".phrase").textContent = data.texts[sentence];
  figure.querySelector(".split").textContent = data.splits[sentence];
  figure.querySelector(".image").textContent = `Image ${data.imageNames[data.imageIndices[sentence]]}`;
  const predictionLines = data.runs.map((run, runIndex) => createPredictionLine(run, runIndex, sentence));
  figure.querySelector("figcaption").append(...predictionLines);
  return figure;
}

function createCard(sentence) {
  const figure = createFigure(sentence);
  figure.onclick = () => openDialog(sentence);
  figure.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault(); // otherwise the same key press would activate the dialog's Close button
    openDialog(sentence);
  });
  return figure;
}

// The URL fragment stores the filters and the open card, so that reloading, shared links and Back all work.
function buildUrlFragment(openSentence) {
  const changedFields = fields.filter((field) => getFieldValue(field) !== defaultValues.get(field));
  const parameters = new URLSearchParams(changedFields.map((field) => [field.name, getFieldValue(field)]));
  if (openSentence !== undefined) parameters.set("card", openSentence);
  return `#gallery${parameters.size ? "?" : ""}${parameters}`;
}

function openDialog(sentence) {
  history.pushState({ isDialogEntry: true }, "", buildUrlFragment(sentence));
  renderDialog(sentence);
}

function renderDialog(sentence) {
  const figure = createFigure(sentence);
  figure.removeAttribute("tabindex");
  figure.querySelector("svg").style.aspectRatio = data.imageSizes[data.imageIndices[sentence]].join(" / ");
  dialogContent.replaceChildren(figure);
  if (!dialog.open) dialog.showModal();
}

function closeDialog() {
  if (history.state?.isDialogEntry) return history.back();
  history.replaceState(null, "", buildUrlFragment());
  dialog.close();
}

function restoreStateFromUrl() {
  const [section, query] = location.hash.split("?");
  const parameters = new URLSearchParams(query);
  const previousFragment = buildUrlFragment();
  for (const field of section === "#gallery" ? fields : []) {
    const value = parameters.get(field.name) ?? defaultValues.get(field);
    if (field.type === "checkbox") field.checked = value === "1";
    else field.value = value;
    if (field.selectedIndex === -1) field.value = defaultValues.get(field);
  }
  if (buildUrlFragment() !== previousFragment) applyFilters();
  const sentence = sentences[parameters.get("card")];
  if (Number.isInteger(sentence)) renderDialog(sentence);
  else dialog.close();
}

// Returns the first new card.
function appendCardBatch() {
  const startIndex = cardGrid.childElementCount;
  cardGrid.append(...matchingSentences.slice(startIndex, startIndex + CARD_BATCH_SIZE).map(createCard));
  showMoreButton.hidden = cardGrid.childElementCount === matchingSentences.length;
  return cardGrid.children[startIndex];
}

function applyFilters() {
  matchingSentences = findMatchingSentences(Object.fromEntries(new FormData(filterForm)));
  const matchCount = matchingSentences.length.toLocaleString("en");
  const totalCount = sentences.length.toLocaleString("en");
  getElement("count").textContent = `${matchCount} of ${totalCount} ${data.trueBoxes ? "sentences" : "labels"}`;
  cardGrid.replaceChildren();
  appendCardBatch();
}

filterForm.oninput = () => {
  applyFilters();
  history.replaceState(null, "", buildUrlFragment());
};
filterForm.onsubmit = (event) => event.preventDefault();
showMoreButton.onclick = () => appendCardBatch().focus();
dialog.onclick = (event) => {
  if (!event.target.closest("figcaption")) closeDialog(); // a click on the caption may be selecting its text
};
dialog.oncancel = (event) => {
  event.preventDefault();
  closeDialog();
};
addEventListener("popstate", restoreStateFromUrl);
applyFilters();
restoreStateFromUrl();
if (location.hash.startsWith("#gallery?")) getElement("gallery").scrollIntoView();
