"use strict";

const decodeBase64 = text => Uint8Array.from(atob(text), character => character.charCodeAt(0));

// A perspective view of a scene from `encode_scene`. Viewers in one `group` share their viewpoint.
class Viewer {
  static COLORS = {camera: "#ff5a4d", query: "#3ddc84", selected: "#ffe14d", edge: "#58a6ff"};
  static DISTANCE = 4;  // from the eye to the orbit's center, in scene radii

  constructor(canvas, scene, group = {viewers: []}) {
    Object.assign(this, {canvas, group, selected: null, neighbors: [], onselect: null});
    group.viewers.push(this);
    this.setScene(scene);
    let dragLength = 0;
    canvas.onpointerdown = event => { dragLength = 0; canvas.setPointerCapture(event.pointerId); };
    canvas.onpointermove = event => {
      if (!event.buttons) return;
      dragLength += Math.hypot(event.movementX, event.movementY);
      if (event.shiftKey || event.buttons > 1) this.pan(event.movementX, event.movementY);
      else { group.yaw -= event.movementX / 150; group.pitch += event.movementY / 150; }
      this.requestDraw();
    };
    canvas.onclick = event => { if (dragLength < 4) this.pickCamera(event); };
    canvas.oncontextmenu = event => event.preventDefault();
    canvas.onwheel = event => {
      event.preventDefault();
      group.zoom *= Math.exp(-event.deltaY / 600);
      this.requestDraw();
    };
  }

  setScene(scene) {
    this.points = new Float32Array(decodeBase64(scene.points).buffer);
    this.colors = decodeBase64(scene.colors);
    this.cameras = new Map(scene.cameras.map(camera => [camera.name, camera]));
    this.frustumSize = scene.frustum_size;
    Object.assign(this.group, {yaw: 0.3, pitch: 0.35, zoom: 1.25, target: [0, 0, 0]});
    this.draw();
  }

  getAxes() {
    const {yaw, pitch} = this.group, [cy, sy, cp, sp] = [Math.cos(yaw), Math.sin(yaw), Math.cos(pitch), Math.sin(pitch)];
    return [[cy, 0, sy], [sy * sp, cp, -cy * sp], [-sy * cp, sp, cy * cp]];
  }

  pan(dx, dy) {
    const [right, down] = this.getAxes(), step = 2.5 / (this.canvas.clientHeight * this.group.zoom);
    this.group.target = this.group.target.map((value, axis) => value - step * (dx * right[axis] + dy * down[axis]));
  }

  // Returns a function from a point to [u, v, depth], or to null behind the eye.
  makeProjection() {
    const [right, down, forward] = this.getAxes(), [x0, y0, z0] = this.group.target, {width, height} = this.canvas;
    const distance = Viewer.DISTANCE / this.group.zoom, focalLength = 0.4 * height * Viewer.DISTANCE;
    return (x, y, z) => {
      x -= x0; y -= y0; z -= z0;
      const depth = distance + x * forward[0] + y * forward[1] + z * forward[2], scale = focalLength / depth;
      if (depth < 0.02 * distance) return null;
      const u = x * right[0] + y * right[1] + z * right[2], v = x * down[0] + y * down[1] + z * down[2];
      return [width / 2 + scale * u, height / 2 + scale * v, depth];
    };
  }

  pickCamera(event) {
    const project = this.makeProjection(), scale = this.canvas.width / this.canvas.clientWidth;
    let nearest = null, minDistance = 20 * scale;
    for (const camera of this.cameras.values()) {
      const point = project(...camera.center);
      const distance = point ? Math.hypot(point[0] - scale * event.offsetX, point[1] - scale * event.offsetY) : Infinity;
      if (distance < minDistance) [nearest, minDistance] = [camera.name, distance];
    }
    if (nearest !== null) this.onselect?.(nearest);
  }

  requestDraw() {
    this.group.frame ||= requestAnimationFrame(() => {
      this.group.frame = 0;
      this.group.viewers.forEach(viewer => viewer.draw());
    });
  }

  draw() {
    const context = this.canvas.getContext("2d"), project = this.makeProjection();
    this.drawPoints(context, project);
    const stroke = (color, lineWidth, paths) => {
      Object.assign(context, {strokeStyle: color, lineWidth, lineJoin: "bevel"});
      for (const path of paths) {
        const pixels = path.map(point => project(...point));
        if (pixels.includes(null)) continue;
        context.beginPath();
        pixels.forEach(([u, v]) => context.lineTo(u, v));
        context.stroke();
      }
    };
    const makeFrustum = ({center, corners}) => {
      const size = this.frustumSize / Math.sqrt(this.group.zoom);
      const [a, b, c, d] = corners.map(corner => corner.map((value, axis) => center[axis] + size * value));
      return [a, b, c, d, a, center, b, c, center, d];
    };
    const cameras = [...this.cameras.values()], selected = this.cameras.get(this.selected);
    stroke(Viewer.COLORS.camera, 1, cameras.filter(camera => !camera.is_query).map(makeFrustum));
    stroke(Viewer.COLORS.query, 2, cameras.filter(camera => camera.is_query).map(makeFrustum));
    if (!selected) return;
    const neighbors = this.neighbors.map(name => this.cameras.get(name)).filter(Boolean);
    stroke(Viewer.COLORS.edge, 1, neighbors.map(camera => [selected.center, camera.center]));
    stroke(Viewer.COLORS.selected, 3, [makeFrustum(selected)]);
  }

  drawPoints(context, project) {
    const {points, colors, canvas: {width, height}} = this, image = context.createImageData(width, height);
    const depths = new Float32Array(width * height).fill(Infinity), pixels = new Uint32Array(image.data.buffer);
    for (let index = 0; index < points.length; index += 3) {
      const point = project(points[index], points[index + 1], points[index + 2]);
      if (!point || point[0] < 0 || point[1] < 0 || point[0] >= width - 1 || point[1] >= height - 1) continue;
      const offset = Math.floor(point[1]) * width + Math.floor(point[0]);
      const rgba = 0xff000000 | colors[index + 2] << 16 | colors[index + 1] << 8 | colors[index];
      for (const pixel of [offset, offset + 1, offset + width, offset + width + 1]) {
        if (point[2] < depths[pixel]) { depths[pixel] = point[2]; pixels[pixel] = rgba; }
      }
    }
    context.putImageData(image, 0, 0);
  }
}
