//! Prints the five commonest words of at least MIN_LENGTH letters: my-app INPUT MIN_LENGTH
use firesteel::capture;

fn main() -> firesteel::Result<()> {
    firesteel::run(|sc| {
        let input = std::env::args().nth(1).ok_or("usage: my-app INPUT MIN_LENGTH")?;
        let min_length: usize = std::env::args().nth(2).unwrap_or("1".into()).parse()?;

        let counts = sc
            .text_file(input)
            .flat_map_into(|line, out| out.extend(line.split_whitespace().map(str::to_lowercase)))
            .filter(capture!([min_length] move |word| word.len() >= *min_length))
            .map(|word| (word.clone(), 1))
            .reduce_by_key(|a, b| a + b);

        for (word, count) in counts.top_by(5, |(_, count)| *count)? {
            println!("{word}\t{count}");
        }
        Ok(())
    })
}
