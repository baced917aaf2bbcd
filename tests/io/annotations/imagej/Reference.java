// ImageJ as the reference for outlines and masks. With ij.jar on the class path:
//   java Reference.java draw FOLDER COUNT   writes rois.zip, and filled.png with one 48×48 cell for each ROI
//   java Reference.java fill SET.zip WIDTH HEIGHT OUT.tif   paints ROI number i with the value i
//   java Reference.java open IN.tif OUT.raw   prints the size and calibration, and dumps 32-bit pixels
//   java Reference.java position C Z T DIRECTORY   writes stack.tif with ROI i filled on plane i, and its ROI sets

import ij.*;
import ij.gui.*;
import ij.io.*;
import ij.process.*;
import java.io.*;
import java.util.*;
import java.util.zip.*;

public class Reference {
    static final int SIDE = 48;
    static final Random random = new Random(1);

    public static void main(String[] words) throws IOException {
        if (words[0].equals("draw")) draw(words[1], Integer.parseInt(words[2]));
        if (words[0].equals("fill")) fill(words[1], Integer.parseInt(words[2]), Integer.parseInt(words[3]), words[4]);
        if (words[0].equals("open")) open(words[1], words[2]);
        if (words[0].equals("position")) writePositions(Integer.parseInt(words[1]), Integer.parseInt(words[2]), Integer.parseInt(words[3]), words[4]);
    }

    static void writePositions(int channelCount, int sliceCount, int frameCount, String directory) throws IOException {
        ImagePlus image = IJ.createImage("", "16-bit black", SIDE, 9, channelCount * sliceCount * frameCount);
        image.setDimensions(channelCount, sliceCount, frameCount);
        image.setOpenAsHyperStack(true);
        try (ZipOutputStream positions = new ZipOutputStream(new FileOutputStream(new File(directory, "positions.zip")));
             ZipOutputStream names = new ZipOutputStream(new FileOutputStream(new File(directory, "names.zip")))) {
            for (int plane = 1; plane <= image.getStackSize(); plane++) {
                Roi roi = new Roi(plane, 1, 1, 2);
                roi.setName(String.format("%04d-0002-%04d", plane, plane));  // the ROI Manager's default
                names.putNextEntry(new ZipEntry(roi.getName() + ".roi"));
                names.write(RoiEncoder.saveAsByteArray(roi));
                image.setPosition(plane);
                roi.setPosition(image);
                positions.putNextEntry(new ZipEntry(roi.getName() + ".roi"));
                positions.write(RoiEncoder.saveAsByteArray(roi));
                ImageProcessor pixels = image.getStack().getProcessor(plane);
                pixels.setValue(plane);
                pixels.fill(roi);
            }
        }
        new FileSaver(image).saveAsTiff(new File(directory, "stack.tif").getPath());
    }

    static int whole(int low, int high) { return low + random.nextInt(high - low); }

    static double real(int low, int high) { return low + random.nextDouble() * (high - low); }

    static PolygonRoi polygon(int type, boolean subPixel) {
        int count = type == Roi.FREEROI ? 30 : whole(4, 9);
        float[] x = new float[count], y = new float[count];
        int[] wholeX = new int[count], wholeY = new int[count];
        for (int i = 0; i < count; i++) {
            double angle = 2 * Math.PI * (i + real(0, 1) / 2) / count, radius = real(9, 24);
            wholeX[i] = Math.round(x[i] = (float) (21 + radius * Math.cos(angle)));
            wholeY[i] = Math.round(y[i] = (float) (21 + radius * Math.sin(angle)));
        }
        return subPixel ? new PolygonRoi(x, y, count, type) : new PolygonRoi(wholeX, wholeY, count, type);
    }

    static Roi halved(Roi roi) {
        FloatPolygon points = roi.getFloatPolygon();
        for (int i = 0; i < points.npoints; i++) {
            points.xpoints[i] = Math.round(2 * points.xpoints[i]) / 2f;
            points.ypoints[i] = Math.round(2 * points.ypoints[i]) / 2f;
        }
        return new PolygonRoi(points, Roi.POLYGON);
    }

    static Roi spline(boolean subPixel) {
        PolygonRoi roi = polygon(Roi.POLYGON, subPixel);
        roi.fitSpline();
        return roi;
    }

    static Roi oval() { return new OvalRoi(whole(-3, 15), whole(-3, 15), whole(4, 30), whole(4, 30)); }

    static Roi rectangle() { return new Roi(whole(-3, 15), whole(-3, 15), whole(4, 30), whole(4, 30)); }

    static Roi thresholded() {
        ByteProcessor noise = new ByteProcessor(SIDE, SIDE);
        for (int i = 0; i < SIDE * 12; i++) noise.set(SIDE + i, random.nextBoolean() ? 255 : 0);
        noise.setThreshold(255, 255, ImageProcessor.NO_LUT_UPDATE);
        return new ij.plugin.filter.ThresholdToSelection().convert(noise);
    }

    static Map<String, Roi> oneOfEach() {
        Map<String, Roi> rois = new LinkedHashMap<>();
        rois.put("rectangle", rectangle());
        rois.put("oval", oval());
        rois.put("polygon", polygon(Roi.POLYGON, false));
        rois.put("freehand", polygon(Roi.FREEROI, false));
        rois.put("rounded rectangle", new Roi(whole(-3, 9), whole(-3, 9), whole(9, 36), whole(9, 36), whole(2, 30)));
        rois.put("sub-pixel rectangle", new Roi(real(-3, 15), real(-3, 15), real(4, 30), real(4, 30)));
        rois.put("sub-pixel oval", new OvalRoi(real(-3, 15), real(-3, 15), real(4, 30), real(4, 30)));
        rois.put("sub-pixel polygon", polygon(Roi.POLYGON, true));
        rois.put("sub-pixel freehand", polygon(Roi.FREEROI, true));
        rois.put("half-pixel polygon", halved(polygon(Roi.POLYGON, true)));
        rois.put("spline", spline(false));
        rois.put("sub-pixel spline", spline(true));
        rois.put("ellipse", new EllipseRoi(real(2, 15), real(2, 40), real(25, 44), real(2, 40), real(2, 9) / 10));
        rois.put("rotated rectangle", new RotatedRectRoi(real(2, 15), real(2, 40), real(25, 44), real(2, 40), real(3, 15)));
        rois.put("composite of polygons", new ShapeRoi(polygon(Roi.POLYGON, false)).xor(new ShapeRoi(rectangle())));
        rois.put("composite of ovals", new ShapeRoi(oval()).xor(new ShapeRoi(oval())));
        rois.put("composite with curves", new ShapeRoi(new java.awt.geom.Ellipse2D.Double(real(0, 9), real(0, 9), real(9, 36), real(9, 36))).xor(new ShapeRoi(rectangle())));
        rois.put("thresholded", thresholded());
        return rois;
    }

    static void draw(String folder, int count) throws IOException {
        int kinds = oneOfEach().size();
        ByteProcessor sheet = new ByteProcessor(SIDE * kinds, SIDE * count);
        try (ZipOutputStream set = new ZipOutputStream(new FileOutputStream(new File(folder, "rois.zip")))) {
            for (int row = 0; row < count; row++) {
                int column = 0;
                for (Map.Entry<String, Roi> each : oneOfEach().entrySet()) {
                    byte[] saved = RoiEncoder.saveAsByteArray(each.getValue());
                    set.putNextEntry(new ZipEntry(each.getKey() + "-" + row + ".roi"));
                    set.write(saved);
                    ByteProcessor cell = new ByteProcessor(SIDE, SIDE);
                    cell.setValue(255);
                    cell.fill(RoiDecoder.openFromByteArray(saved));
                    sheet.insert(cell, SIDE * column++, SIDE * row);
                }
            }
        }
        new FileSaver(new ImagePlus("", sheet)).saveAsPng(new File(folder, "filled.png").getPath());
    }

    static void fill(String path, int width, int height, String output) throws IOException {
        FloatProcessor canvas = new FloatProcessor(width, height);
        try (ZipInputStream set = new ZipInputStream(new FileInputStream(path))) {
            for (int number = 1; set.getNextEntry() != null; number++) {
                canvas.setValue(number);
                canvas.fill(RoiDecoder.openFromByteArray(set.readAllBytes()));
            }
        }
        new FileSaver(new ImagePlus("", canvas)).saveAsTiff(output);
    }

    static void open(String path, String output) throws IOException {
        ImagePlus image = new Opener().openImage(path);
        ij.measure.Calibration scale = image.getCalibration();
        System.out.println(image.getNFrames() + " " + image.getNSlices() + " " + image.getNChannels() + " " + image.getHeight()
            + " " + image.getWidth() + " " + scale.pixelDepth + " " + scale.pixelHeight + " " + scale.pixelWidth + " " + scale.getUnit());
        try (DataOutputStream raw = new DataOutputStream(new BufferedOutputStream(new FileOutputStream(output)))) {
            for (int plane = 1; plane <= image.getStackSize(); plane++)
                for (int i = 0; i < image.getWidth() * image.getHeight(); i++)
                    raw.writeFloat(image.getStack().getProcessor(plane).getf(i));
        }
    }
}
