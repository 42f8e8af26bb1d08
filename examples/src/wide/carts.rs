//! Nested records, from JSON Lines.

use firesteel::{Context, Result};
use serde::{Deserialize, Serialize};
use std::path::Path;

#[derive(Serialize, Deserialize, Clone)]
struct Cart {
    id: u64,
    customer: Customer,
    items: Vec<Item>,
}

#[derive(Serialize, Deserialize, Clone)]
struct Customer {
    name: String,
    country: String,
}

#[derive(Serialize, Deserialize, Clone)]
struct Item {
    category: String,
    quantity: u32,
    cents: u64,
}

pub fn run(sc: &Context, input: &Path) -> Result<()> {
    let sales = sc.json_lines_file::<Cart>(input).flat_map_into(|Cart { customer, items, .. }, out| {
        let create_sale =
            |item: &Item| ((customer.country.clone(), item.category.clone()), item.cents * u64::from(item.quantity));
        out.extend(items.iter().map(create_sale));
    });
    for ((country, category), cents) in sales.reduce_by_key(|a, b| a + b).sort_by_key().collect()? {
        println!("{country}\t{category}\t{cents}");
    }
    Ok(())
}
