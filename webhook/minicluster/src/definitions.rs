//! The two CRDs. Both have the same fields, and each its own defaults and rules.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSON, JSONSchemaProps, JSONSchemaPropsOrArray, JSONSchemaPropsOrBool,
};
use kube::{CustomResourceExt, ResourceExt};
use serde_json::{Value, json};

use super::flux::{BROKER_PORT, CONNECT_TIMEOUT, LOG_LEVEL};
use super::spec::{Definition, NO_DEADLINE};
use super::validation::{self, at};
use super::{layout, operator, view};

pub const OPERATORS_NAME: &str = "miniclusters.flux-framework.org";
const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
/// The operator's own manifest has it, and applying that over ours leaves our label.
const GENERATOR: &str = "controller-gen.kubebuilder.io/version";

fn with_schema(edit: impl Fn(&mut JSONSchemaProps)) -> CustomResourceDefinition {
    let mut crd = Definition::crd();
    let versions = crd.spec.versions.iter_mut();
    for root in versions.filter_map(|version| version.schema.as_mut()?.open_api_v3_schema.as_mut()) {
        // Kubernetes' own descriptions would triple the size.
        for path in [
            &["spec", "pod", "securityContext"][..],
            &["spec", "pod", "tolerations"],
            &["spec", "flux", "container", "securityContext"],
            &["spec", "containers", "*", "securityContext"],
            &["spec", "services", "*", "securityContext"],
        ] {
            let schema = at(root, path).into_iter();
            schema.for_each(|schema| for_each_below(schema, &|inner| inner.description = None));
        }
        for_each_below(root, &|field| {
            field.default.iter_mut().for_each(|it| drop_nulls(&mut it.0))
        });
        edit(root);
    }
    crd
}

/// A default names only the fields that have a value.
fn drop_nulls(default: &mut Value) {
    if let Value::Object(fields) = default {
        fields.retain(|_, value| !value.is_null());
        fields.values_mut().for_each(drop_nulls);
    }
}

fn for_each_below(schema: &mut JSONSchemaProps, edit: &dyn Fn(&mut JSONSchemaProps)) {
    let mut below = Vec::from_iter(schema.properties.iter_mut().flat_map(|fields| fields.values_mut()));
    if let Some(JSONSchemaPropsOrArray::Schema(items)) = &mut schema.items {
        below.push(items);
    }
    if let Some(JSONSchemaPropsOrBool::Schema(values)) = &mut schema.additional_properties {
        below.push(values);
    }
    for inner in below {
        edit(inner);
        for_each_below(inner, edit);
    }
}

/// The one that an administrator applies.
pub fn ours() -> CustomResourceDefinition {
    with_schema(|root| {
        // Stored objects have these, and a manifest that is applied again must come out the same.
        for list in ["containers", "services"] {
            let context = ["spec", list, "*", "securityContext"];
            set_default(root, &context, json!({ "privileged": false }));
            set_default(root, &[&context[..], &["privileged"]].concat(), json!(false));
        }
        validation::add_to(root);
    })
}

pub fn operators() -> CustomResourceDefinition {
    let mut crd = with_schema(|root| {
        if let Some(spec) = at(root, &["spec"]) {
            loosen(spec);
        }
        validation::add_operators_to(root);
    });
    crd.metadata.name = Some(OPERATORS_NAME.to_owned());
    crd.labels_mut().insert(MANAGED_BY.into(), common::api::NAME.into());
    (crd.spec.group, crd.spec.names.short_names) = (operator::GROUP.to_owned(), None);
    crd.spec
        .versions
        .iter_mut()
        .for_each(|version| version.name = operator::VERSION.to_owned());
    crd
}

/// Any field may be empty or 0, which means that it is not set.
fn loosen(spec: &mut JSONSchemaProps) {
    for_each_below(spec, &|field| {
        (field.default, field.min_length) = (None, None);
        field.pattern = field.pattern.take().map(|pattern| format!("^$|{pattern}"));
    });
    for bound in ["minSize", "maxSize"] {
        at(spec, &[bound])
            .into_iter()
            .for_each(|field| field.minimum = Some(0.0));
    }
    for (path, default) in [
        (&["size"][..], json!(1)),
        (&["tasks"], json!(1)),
        (&["deadlineSeconds"], json!(NO_DEADLINE)),
        (&["interactive"], json!(false)),
        (&["cleanup"], json!(false)),
        (&["containers", "*", "image"], json!(operator::DEFAULT_IMAGE)),
        (&["services", "*", "image"], json!(operator::DEFAULT_IMAGE)),
        (&["flux", "connectTimeout"], json!(CONNECT_TIMEOUT)),
        (&["flux", "logLevel"], json!(LOG_LEVEL)),
        (&["flux", "container", "image"], json!(view::DEFAULT_IMAGE)),
        (&["flux", "container", "name"], json!(view::DEFAULT_NAME)),
        (&["flux", "container", "mountPath"], json!(layout::DEFAULT_FLUX_MOUNT)),
        (&["flux", "bursting", "leadBroker", "port"], json!(BROKER_PORT)),
    ] {
        set_default(spec, path, default);
    }
}

fn set_default(root: &mut JSONSchemaProps, path: &[&str], default: Value) {
    if let Some(field) = at(root, path) {
        field.default = Some(JSON(default));
    }
}

pub fn is_ours(crd: &impl ResourceExt) -> bool {
    crd.labels().get(MANAGED_BY).is_some_and(|by| by == common::api::NAME) && !crd.annotations().contains_key(GENERATOR)
}
