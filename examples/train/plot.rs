//! The loss curves, as an SVG.

use std::error::Error;

use plotters::prelude::*;

use crate::Run;

const COLOURS: [RGBColor; 3] = [RGBColor(110, 110, 110), RGBColor(0, 114, 178), RGBColor(136, 34, 85)];

pub fn render_loss_curves(runs: [&Run; 3], title: &str) -> Result<String, Box<dyn Error>> {
    let points = || runs.iter().flat_map(|run| &run.curve);
    let steps = points().map(|point| point.0).max().unwrap_or(1);
    let (low, high) =
        points().fold((f32::MAX, f32::MIN), |(low, high), point| (low.min(point.1), high.max(point.1)));

    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (760, 440)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(title, ("sans-serif", 20))
        .margin(20)
        .x_label_area_size(45)
        .y_label_area_size(55)
        .build_cartesian_2d(0..steps, low - 0.05..high + 0.05)?;
    let font = ("sans-serif", 16);
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .label_style(font)
        .x_desc("step")
        .y_desc("validation loss (nats per byte)")
        .draw()?;
    for (run, colour) in runs.into_iter().zip(COLOURS) {
        let stroke = colour.stroke_width(2);
        (chart.draw_series(LineSeries::new(run.curve.iter().copied(), stroke))?)
            .label(format!("{}, lr {}: {:.3}", run.rule, run.lr, run.loss()))
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], stroke));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperRight)
        .label_font(font)
        .background_style(WHITE)
        .draw()?;
    area.present()?;
    drop((chart, area));
    Ok(svg)
}
