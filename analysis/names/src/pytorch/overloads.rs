//! The dispatcher's function for an operator joins its name and its overload's with `_`, which both may also have.
//! Most overloads begin with a capital. These lists tell the rest apart, for the operators of PyTorch 2.11 that can launch.

const OVERLOADS: &str = "all array atol_rtol_float atol_rtol_tensor beta bin_ct bins_tensor ccol_row_value center \
    comp_plain_value correction crow_col_value data decimals deprecated device dim dim_max dim_min dimname dims dtype \
    dtype_layout dx eigenvalues eigvals ellipsis_idx float from generator generator_with_names grad_input indexing indices \
    input int int_bins intlist inverse low m memory_format msg n_scalar named_out_dim names no_stats ord_str other \
    other_scalar out out_mode output output_mask p p_str padding padding_idx periodic periodic_alpha quantized rcond_tensor \
    reduce result scalar scalararray scalarint scalarrayarray scalarrayint sections self sign size sizes source src \
    stable start step str_ord tensor_indices_or_sections tensor_lr tensor_qparams tensorarray tensorarrayint tensors to \
    tol_tensor two unary using_ints using_names value values vec x";

/// Operators whose own names end as an overload does.
const ENDINGS: &str = "affine_grid_generator align_tensors align_to along_dim assert_scalar backward_data backward_input \
    backward_reduce batch_dim bin_tensors broadcast_tensors broadcast_to cachemask_tensor_qparams cholesky_inverse \
    col_indices copy_from dense_dim dense_tensors dims_and_tensors affine_quantized empty_quantized except_dim \
    foreach_sign get_values index_reduce linalg_eigvals polynomial_p refine_names resize_output row_indices \
    scatter_reduce segment_reduce set_data slice_inverse sparse_indices sum_to_size tril_indices triu_indices \
    unique_dim with_dims with_indices with_sizes";

/// What neither list gets right.
const EXCEPTIONS: [(&str, &str); 7] = [
    ("_to_sparse_sparse_dim", "_to_sparse"),
    ("_to_sparse_sparse_dim_out", "_to_sparse"),
    ("geqrf_a", "geqrf"),
    ("range_out_", "range"),
    ("scatter_reduce", "scatter"),
    ("scatter_reduce_out", "scatter"),
    ("to_sparse_sparse_dim", "to_sparse"),
];

pub fn operator_of(function: &str) -> &str {
    if let Some((_, operator)) = EXCEPTIONS.iter().find(|(known, _)| *known == function) {
        return operator;
    }
    let capital =
        function.match_indices('_').find(|(at, _)| function[at + 1..].starts_with(char::is_uppercase));
    let capital = capital.filter(|_| !function.starts_with("_cast_"));
    let mut name = capital.map_or(function, |(at, _)| &function[..at]);
    while !ENDINGS.split(' ').any(|ending| name.ends_with(ending)) {
        let shorter =
            OVERLOADS.split(' ').filter_map(|overload| name.strip_suffix(overload)?.strip_suffix('_'));
        match shorter.filter(|it| it.contains(char::is_alphabetic)).min_by_key(|it| it.len()) {
            Some(shorter) => name = shorter,
            None => break,
        }
    }
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_overload_is_not_part_of_the_name() {
        for (function, operator) in [
            ("add__Tensor", "add_"),
            ("sum_dim_IntList", "sum"),
            ("random__from", "random_"),
            ("arange_start_out", "arange"),
            ("_foreach_addcdiv__ScalarList", "_foreach_addcdiv_"),
            ("_softmax_backward_data_out", "_softmax_backward_data"),
            ("max_pool2d_with_indices_backward_grad_input", "max_pool2d_with_indices_backward"),
            ("scatter_reduce_two", "scatter_reduce"),
            ("index_select", "index_select"),
        ] {
            assert_eq!(operator_of(function), operator);
        }
    }
}
