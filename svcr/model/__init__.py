"""The trained network. It maps tensors to tensors, and does no file I/O.

The paper's equations, each of which is also in the docstring of the code that computes it:

    a_i       detector features + routed expert features          router.Router.forward
    s, s_c    the sentence and its subject chunk                  svcr.SVCR.encode_text, text.TextEncoder
    u_i       sum_j gamma_ij p_j                                  uor.UOR.forward
    g_i       sigmoid(MLP([a_i, u_i]))                            uor.UOR.forward
    o_i       g_i * u_i + (1 - g_i) * a_i                         uor.UOR.forward
    geo_ij    [dx, dy, log size ratios, distance, cos, sin, IoU]  geometry.compute_pair_geometry
    z_ij      [a_i, a_j, MLP(geo_ij)]                             prr.PairMLP.iter_hidden_tiles
    r_ij      sigmoid(MLP_gate(z_ij)) * MLP_rel(z_ij)             prr.PRR.score_pairs
    scores    o_i . s_c and r_ij . s                              svcr.SVCR.score

    L         L_una + L_pair + L_div + L_cons                     svcr.SVCR.losses
    L_una     InfoNCE on o_i . s_c                                losses.compute_anchor_loss
    L_pair    InfoNCE on r_ij . s, pooled for each anchor         losses.compute_anchor_loss
    L_div     |B B^T - I|_F^2                                     losses.compute_diversity_loss
    L_cons    -log sum_{i in TopK(v_una)} v_pair(i)               losses.compute_consistency_loss

    pair_i    (sum_j exp(r_ij . s) + sum_j exp(r_ji . s)) / 2     fusion.compute_log_pair_sums
    score_i   lambda * pair_i + (1 - lambda) * (o_i . s_c)        fusion.fuse_by_paper_formula

In shapes, B counts images, K anchors per image, S sentences per image and m partners per anchor. d is the model's
`width`. docs/method.md explains the choices that the paper leaves open.
"""
