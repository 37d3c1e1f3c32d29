//! Holds the .proto files to `wire-contract.tsv`: the names, numbers and types that clients of
//! open-gpdb/yagpcc were compiled against.

use prost_reflect::{DescriptorPool, Kind};

fn type_name(kind: &Kind) -> String {
    let name = match kind {
        Kind::Message(message) => message.full_name().to_owned(),
        Kind::Enum(values) => values.full_name().to_owned(),
        scalar => format!("{scalar:?}"),
    };
    name.trim_start_matches("yagpcc.").to_owned()
}

/// The `kind`, `number` and `type` columns as our descriptors would fill them.
fn ours(pool: &DescriptorPool, kind: &str, owner: &str, name: &str) -> Option<String> {
    let owner = format!("yagpcc.{owner}");
    Some(match kind {
        "enum" => format!("enum {} ", pool.get_enum_by_name(&owner)?.get_value_by_name(name)?.number()),
        "empty" => pool.get_message_by_name(&owner).map(|_| "empty  ".to_owned())?,
        "rpc" => {
            let method = pool.get_service_by_name(&owner)?.methods().find(|m| m.name() == name)?;
            let [input, output] = [method.input(), method.output()].map(|m| type_name(&Kind::Message(m)));
            format!("rpc  {input} {output}")
        }
        _ => {
            let field = pool.get_message_by_name(&owner)?.get_field_by_name(name)?;
            let kind = if field.is_list() { "repeated" } else { "field" };
            format!("{kind} {} {}", field.number(), type_name(&field.kind()))
        }
    })
}

#[test]
fn every_row_of_the_contract_holds() {
    let pool = DescriptorPool::decode(yagpcc_proto::DESCRIPTORS).unwrap();
    let rows: Vec<_> = include_str!("wire-contract.tsv").lines().skip(1).collect();
    assert_eq!(rows.len(), 726);
    for row in rows {
        let [_file, kind, owner, name, number, types] = row.split('\t').collect::<Vec<_>>()[..] else {
            panic!("not six columns: {row}");
        };
        assert_eq!(ours(&pool, kind, owner, name), Some(format!("{kind} {number} {types}")), "{row}");
    }
}
