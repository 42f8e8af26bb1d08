//! The columns that the queries use. Each partition generates its own part of a table.

use firesteel::{CompactString, Context, Data, Emitter, Rdd, Ship};
use serde::{Deserialize, Serialize};
use std::sync::LazyLock;
use tpchgen::dates::TPCHDate;
use tpchgen::distribution::Distributions;
use tpchgen::generators::{CustomerGenerator, LineItemGenerator, OrderGenerator};
use tpchgen::text::TextPool;

/// Year, month and day.
pub type Date = (u16, u8, u8);

#[derive(Serialize, Deserialize, Clone)]
pub struct LineItem {
    pub order: i64,
    pub quantity: i64,
    pub price_cents: i64,
    pub discount_percent: i64,
    pub tax_percent: i64,
    pub return_flag: char,
    pub status: char,
    pub ship_date: Date,
}

#[derive(Serialize, Deserialize, Clone)]
pub struct Order {
    pub key: i64,
    pub customer: i64,
    pub date: Date,
    pub ship_priority: i32,
}

#[derive(Serialize, Deserialize, Clone)]
pub struct Customer {
    pub key: i64,
    pub segment: CompactString,
}

/// No query reads the comment columns, so their text pool is far smaller than the default 300 MB. This does not affect
/// the other columns.
static COMMENT_TEXT_POOL: LazyLock<TextPool> =
    LazyLock::new(|| TextPool::new(1 << 16, Distributions::static_default()));

pub fn generate_line_items(sc: &Context, scale: f64) -> Rdd<LineItem> {
    generate_table(sc, "lineitem", scale, |scale, part, part_count, out| {
        let rows = LineItemGenerator::new_with_distributions_and_text_pool(
            scale,
            part,
            part_count,
            Distributions::static_default(),
            &COMMENT_TEXT_POOL,
        );
        let get_first_char = |code: &str| char::from(code.as_bytes()[0]);
        out.extend(rows.iter().map(|row| LineItem {
            order: row.l_orderkey,
            quantity: row.l_quantity,
            price_cents: row.l_extendedprice.0,
            discount_percent: row.l_discount.0,
            tax_percent: row.l_tax.0,
            return_flag: get_first_char(row.l_returnflag),
            status: get_first_char(row.l_linestatus),
            ship_date: convert_date(row.l_shipdate),
        }));
    })
}

pub fn generate_orders(sc: &Context, scale: f64) -> Rdd<Order> {
    generate_table(sc, "orders", scale, |scale, part, part_count, out| {
        let rows = OrderGenerator::new_with_distributions_and_text_pool(
            scale,
            part,
            part_count,
            Distributions::static_default(),
            &COMMENT_TEXT_POOL,
        );
        out.extend(rows.iter().map(|row| Order {
            key: row.o_orderkey,
            customer: row.o_custkey,
            date: convert_date(row.o_orderdate),
            ship_priority: row.o_shippriority,
        }));
    })
}

pub fn generate_customers(sc: &Context, scale: f64) -> Rdd<Customer> {
    generate_table(sc, "customer", scale, |scale, part, part_count, out| {
        let rows = CustomerGenerator::new_with_distributions_and_text_pool(
            scale,
            part,
            part_count,
            Distributions::static_default(),
            &COMMENT_TEXT_POOL,
        );
        out.extend(rows.iter().map(|row| Customer { key: row.c_custkey, segment: row.c_mktsegment.into() }));
    })
}

fn generate_table<T: Data>(
    sc: &Context,
    name: &'static str,
    scale: f64,
    generate: impl Fn(f64, i32, i32, &mut Emitter<T>) + Ship,
) -> Rdd<T> {
    let part_count = 32 * scale.ceil() as i32;
    sc.define_rdd(name, (1..=part_count).map(|part| (scale, part, part_count))).build(
        move |&(scale, part, part_count), _, out| {
            generate(scale, part, part_count, out);
            Ok(())
        },
    )
}

fn convert_date(date: TPCHDate) -> Date {
    let (year, month, day) = date.to_ymd();
    (1900 + year as u16, month as u8, day as u8)
}
