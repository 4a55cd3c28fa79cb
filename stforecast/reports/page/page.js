// Download a figure as SVG, or as a PNG at twice its size.
async function convertToPng(url) {
  const image = new Image();
  image.src = url;
  await image.decode();
  const canvas = document.createElement("canvas");
  canvas.width = 2 * image.width;
  canvas.height = 2 * image.height;
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/png");
}

for (const button of document.querySelectorAll("figure button")) {
  button.addEventListener("click", async () => {
    const figure = button.closest("figure");
    const source = new XMLSerializer().serializeToString(figure.querySelector("svg"));
    const svgUrl = "data:image/svg+xml;charset=utf-8," + encodeURIComponent(source);
    const link = document.createElement("a");
    link.href = button.value === "png" ? await convertToPng(svgUrl) : svgUrl;
    link.download = `${figure.dataset.file}.${button.value}`;
    link.click();
  });
}
