//! Three TPC-H queries as typed programs in the style of LINQ, with the benchmark's validation parameters. Monetary
//! amounts are summed as integers, so the results are exact.

mod tables;

use firesteel::{Context, Result};
use std::cmp::Reverse;
use tables::{LineItem, generate_customers, generate_line_items, generate_orders};

/// A query of the benchmark.
#[derive(clap::ValueEnum, Clone, Copy)]
pub enum Query {
    /// Pricing summary report
    #[value(alias = "1")]
    Q1,
    /// Shipping priority
    #[value(alias = "3")]
    Q3,
    /// Forecasting revenue change
    #[value(alias = "6")]
    Q6,
}

pub fn run(sc: &Context, query: Query, scale: f64) -> Result<()> {
    if !(0.001..=1000.0).contains(&scale) {
        return Err(format!("the scale is {scale}; expected a value from 0.001 to 1000").into());
    }
    match query {
        Query::Q1 => run_pricing_summary(sc, scale),
        Query::Q3 => run_shipping_priority(sc, scale),
        Query::Q6 => run_revenue_change(sc, scale),
    }
}

fn run_pricing_summary(sc: &Context, scale: f64) -> Result<()> {
    let groups = generate_line_items(sc, scale)
        .filter(|item| item.ship_date <= (1998, 9, 2))
        .map(|item| {
            let charge = get_discounted_price(item) * (100 + item.tax_percent);
            let columns =
                [item.quantity, item.price_cents, get_discounted_price(item), charge, item.discount_percent, 1];
            ((item.return_flag, item.status), columns.map(i128::from))
        })
        .reduce_by_key_locally(|a, b| std::array::from_fn(|column| a[column] + b[column]))?;
    for ((flag, status), [quantity, price, discounted, charge, discount, count]) in groups {
        let sums = [
            format_ratio(quantity, 1),
            format_ratio(price, 100),
            format_ratio(discounted, 10_000),
            format_ratio(charge, 1_000_000),
        ];
        let means =
            [format_ratio(quantity, count), format_ratio(price, 100 * count), format_ratio(discount, 100 * count)];
        println!("{flag}\t{status}\t{}\t{}\t{count}", sums.join("\t"), means.join("\t"));
    }
    Ok(())
}

fn run_shipping_priority(sc: &Context, scale: f64) -> Result<()> {
    const CUTOFF_DATE: tables::Date = (1995, 3, 15);
    let building_customers = generate_customers(sc, scale)
        .filter(|customer| customer.segment == "BUILDING")
        .map(|customer| (customer.key, ()));
    let open_orders = generate_orders(sc, scale)
        .filter(|order| order.date < CUTOFF_DATE)
        .map(|order| (order.customer, (order.key, (order.date, order.ship_priority))))
        .join(&building_customers)
        .map(|(_, (order, ()))| *order);
    let top_orders = generate_line_items(sc, scale)
        .filter(|item| item.ship_date > CUTOFF_DATE)
        .map(|item| (item.order, get_discounted_price(item)))
        .reduce_by_key(|a, b| a + b)
        .join(&open_orders)
        .top_by(10, |(_, (revenue, (date, _)))| (*revenue, Reverse(*date)))?;
    for (order, (revenue, ((year, month, day), priority))) in top_orders {
        println!("{order}\t{}\t{year}-{month:02}-{day:02}\t{priority}", format_ratio(revenue.into(), 10_000));
    }
    Ok(())
}

fn run_revenue_change(sc: &Context, scale: f64) -> Result<()> {
    let revenue = generate_line_items(sc, scale)
        .filter(|item| item.ship_date.0 == 1994 && (5..=7).contains(&item.discount_percent) && item.quantity < 24)
        .map(|item| item.price_cents * item.discount_percent)
        .sum()?;
    println!("{}", format_ratio(revenue.into(), 10_000));
    Ok(())
}

/// Returns the discounted price of `item`, in hundredths of a cent.
fn get_discounted_price(item: &LineItem) -> i64 {
    item.price_cents * (100 - item.discount_percent)
}

/// Formats `numerator / denominator` with two decimals, rounding half up.
fn format_ratio(numerator: i128, denominator: i128) -> String {
    let hundredths = (200 * numerator + denominator) / (2 * denominator);
    format!("{}.{:02}", hundredths / 100, hundredths % 100)
}
