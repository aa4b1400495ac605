//! A service's variables. Compose would fill one that has no value from its own environment, so none is
//! left that way.

use std::{collections::BTreeMap, io::ErrorKind};

use berth_actors::model::Result;

use super::{node::Node, reader::Reader, service::Draft};

pub fn variables(reader: &mut Reader, draft: &mut Draft, node: &Node) -> Result<()> {
    draft.settings.environment.extend(assignments(reader, node)?);
    Ok(())
}

pub fn assignments(reader: &mut Reader, all: &Node) -> Result<BTreeMap<String, Option<String>>> {
    let assignment = |(name, value, node): (String, Option<String>, Node)| {
        if name.is_empty() || name.contains(['=', '\0']) {
            return Err(node.refuse("a variable's name can't be empty or hold \"=\""));
        }
        let value = value.or_else(|| node.document.variables.get(&name).cloned());
        reader.spend(value.as_ref().map_or(0, String::len)).map_err(|reason| node.refuse(reason))?;
        Ok((name, value))
    };
    all.pairs()?.into_iter().map(assignment).collect()
}

pub fn files(reader: &mut Reader, draft: &mut Draft, all: &Node) -> Result<()> {
    for node in all.items() {
        let mut path = node.clone();
        if node.value.is_object() {
            node.only("path required")?;
            path = node.require("path")?;
        }
        let (file, required) = (path.path()?, node.read("required", Node::boolean)?.unwrap_or(true));
        match reader.read(&file) {
            Ok(bytes) => {
                reader.define(&file, &bytes, &node.document.variables, &mut draft.settings.env_files)?
            }
            Err(error) if error.kind() != ErrorKind::NotFound => {
                return Err(path.refuse(format_args!("can't read {file:?}: {error}")));
            }
            Err(_) if required => {
                return Err(path.refuse(format_args!(
                    "{file:?} does not exist; create it, or write {{path: ..., required: false}}"
                )));
            }
            Err(_) => {}
        }
    }
    Ok(())
}
