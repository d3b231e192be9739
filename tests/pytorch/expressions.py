"""Test expressions. z and w are complex [3, 4, 5], x is real, m is a mask, i holds 3 indices."""

LAYOUT = """
z.reshape(-1, 10); z.mT.reshape(-1); z.flatten(1); z.unflatten(1, (2, 2)); z.permute(2, 0, -2)
z.movedim(0, -1); z.mH; z[0].T; z[0].t(); z[0].H; z[None, ..., None]; z[:1, :, :1].squeeze()
z[:1].squeeze(0); z[:1, :, :1].squeeze((0, -1)); z.squeeze(1); z[0, 0, 0]; z[0, 0, 0].unsqueeze(-1)
z[:1].expand(2, 6, -1, -1); z.repeat(2, 1, 2, 1); z.tile(2); z.flip(-1, 0); z.roll(2, -1)
z.roll((1, -7), (0, 2)); z.roll(3); z.rot90(1, (1, 2)); z.repeat_interleave(2, -1)
torch.cat([z, x, w * w], -1); torch.stack([z, w], -1); torch.stack([z * w, w * w], 1)
torch.cat([z.new_zeros(0), z], 1); torch.hstack([z, w]); z.chunk(2, -1)[1]; z.split([1, 3], 1)[1]
z.unbind(-1)[2]; z.tensor_split(2, -1)[0]; z.narrow(-1, 1, 2); z.unfold(-1, 3, 2); F.pad(z, (1, 2))
F.pad(z, (-1, 2, 1, 0), value=1.5); F.pad(z * w, (1, 2)); F.pad(z, (2, 1), 'reflect')
F.pad(z, (2, 1), 'replicate'); F.pad(z, (2, 1), 'circular'); F.pad(z, (2, 1, 1, 1), 'reflect')
z.tril(); z.triu(1); z.diagonal(0, -2, -1); z[0, 0].diag(); torch.diag_embed(z[0])
torch.broadcast_tensors(z[0], w)[0]; z.contiguous().view(torch.float32)
x[..., :4].contiguous().view(torch.complex64); torch.view_as_real(z * w); z.real; z.conj().imag
torch.view_as_complex(x[..., :2].contiguous()); z.conj().resolve_conj(); z.clone().detach()
"""
CREATION = """
torch.zeros_like(z) + w; torch.ones_like(z); torch.full_like(z, 1 - 2j); z.new_zeros(2, 3)
z.new_ones(2); z.new_full((2,), 3j); torch.zeros_like(x, dtype=torch.cfloat); x.to(torch.cfloat)
torch.zeros_like(z, dtype=torch.float32); torch.full((2,), 2 + 1j)
torch.tensor([1j, 2]) * z[0, 0, :2]; torch.eye(3, dtype=torch.cfloat)
torch.ones(2, dtype=torch.cfloat); torch.empty_like(z).copy_(w[0]); z.clone().fill_(2j)
z.clone().zero_(); torch.complex(x, x[0]); torch.polar(x.abs(), 3 * x); z.to(torch.cdouble)
z.to(torch.float32); z.to(torch.bool); i.to(torch.cfloat); x.type_as(z)
torch.linspace(0, 1j, 5) * z; z.clone().fill_(w[0, 0, 0]); torch.tensor(2j) * x
"""
INDEXING = """
F.embedding(i, z[0]); assign(z, slice(0, 2**63 - 1), w); z.take(i); z.masked_scatter(m, w)
z[1, :, -1]; z[..., 1::2]; z[:, -3:-1]; z[i]; z[:, :, i]; z[i, :, i]; (z * w)[..., i]; z[:, i, i]
z.index_select(-1, i); z.gather(-1, m.long()); z.take_along_dim(m.long(), 1); z[m]
torch.where(m, z, w); torch.where(m, z, x); torch.where(m, z, 0); torch.where(m, x, 1j)
z.masked_fill(m, 2 - 1j); z.masked_fill(m, 0); z.scatter(0, i.view(3, 1, 1).expand_as(w), w)
z.scatter_add(-1, m.long(), w); z.index_add(0, i, w, alpha=2); z.index_copy(0, i, w)
z.index_fill(-1, i, 1j); assign(z, (..., slice(1, 3)), w[..., :2]); assign(z, 1, w[0])
assign(z, (slice(None), slice(-2, None)), 0); assign(z, (..., 0), 2j); assign(z, i, w)
assign(z, (..., slice(None, None, 2)), x[..., :3]); assign(z, m, 0); assign(z, m, 1 + 1j)
assign(torch.zeros_like(z), (slice(2), slice(1, 3), slice(-2, None)), w[:2, :2, :2])
assign(assign(torch.zeros_like(z), (..., slice(2)), w[..., :2]), (..., slice(-1, None)), 1)
assign(z, (..., slice(3, 1)), 0); assign(z, (..., slice(2, 99)), 1); assign(x, 0, z.real[1])
(y := z.clone(), y.real.mul_(2), y.imag.zero_())[0]; (y := z.clone(), y[:, 1].mul_(w[:, 0]))[0]
(y := z.clone(), y.conj()[0].add_(w[0]))[0]; z.index_put((i,), w, accumulate=True)
assign(x, (..., -1), 2); assign(x, (slice(None), slice(1, -1)), x[:, :2]); assign(i, -2, 7)
assign(x, (..., slice(None, None, 2)), 0); assign(m, 1, True); assign(z, (..., -1), x[..., 0])
assign(x, (..., m[0, 0]), x[..., m[0, 0]] / 3); assign(z, (slice(None), m[0]), z[:, m[0]] * 1j)
"""
ARITHMETIC = """
z + w; z - w[0]; z + x; x - z; 2 - z; z - 1j; 1j - x; x + 1j; z[0] + x; z.add(w, alpha=2j); -z
z.sub(x, alpha=3); z.add(2, alpha=1j); z * w; z * x; x * z[0]; z * 2; z * (1 - 2j); 1j * x
x * (2 + 0j); z * 0; x * 0j; z * m; z * i[0]; z[..., :3] * i; i * 1j; z * x.double()
z * x.double()[0, 0, 0]; z[0, 0, 0] * x; z + True; z / w; z / x; x / z; 2 / z; z / 3; z / 2j; x / 2j
z.reciprocal(); z * 1e25 / (w * 1e25); z * 1e-25 / (w * 1e-25); z.div(w, rounding_mode=None)
z.conj() * w; z.conj_physical(); z.square(); z ** 3; z ** -2; z ** 0; z ** 0.5; z ** 1.3; z ** 1j
z ** w; z ** x; 2 ** z; 1j ** x; x.abs() ** z; (z * m) ** 2.5; (z * m) ** (2 + 1j); z[..., :3] ** i
torch.lerp(z, w, 0.3); torch.addcmul(z, w, z, value=2); torch.addcdiv(z, w, z); z.clone().mul_(w)
z == w; z == z; z != 0; z * m == 0; z.isnan(); (z / m).isinf(); z.isfinite(); z.isreal(); z.diff()
"""
FUNCTIONS = """
z.abs(); (z * w).abs(); z.angle(); x.to(torch.cfloat).angle(); (x * 1j).angle(); x.angle()
torch.atan2(x * 0 + 0, x); torch.atan2(x, -(x * 0)); z.sgn(); (z * m).sgn(); z.exp(); z.exp2()
(1j * x).exp(); z.expm1(); (z * 1e-4).expm1(); z.log(); z.log2(); z.log10(); z.log1p(); z.sqrt()
x.to(torch.cfloat).sqrt(); (z * m).sqrt(); z.rsqrt(); z.sin(); z.cos(); z.tan(); z.sinh(); z.cosh()
z.tanh(); (z + 100).tanh(); z.sigmoid(); (z - 50 * m).sigmoid(); z.asin(); z.acos(); z.atan()
z.asinh(); z.acosh(); z.atanh(); z.sinc(); F.normalize(z, dim=-1)
"""
REDUCTIONS = """
torch.logical_and(z * m, w); torch.nan_to_num(z.sgn() * m / m); torch.isclose(z, z * 1)
z.sum(); z.sum(-1); z.sum((0, -1), keepdim=True); (z * w).sum(-1); x.sum(0, dtype=torch.cfloat)
z.mean(); z.mean(-2); z.cumsum(-1); z.prod(-1); z[0, 0].prod(); z.cumprod(-1); z.var(); z.var(-1)
z.std(1, correction=0, keepdim=True); z.std(unbiased=False); torch.var_mean(z, -1)[1]; z.norm()
z.norm(1, -1); torch.linalg.norm(z, dim=(1, 2)); torch.linalg.vector_norm(z, float('inf'), -1)
x.median(); x.median(1, True)[0]; x.median(-1)[1]; x.kthvalue(2)[0]
z.conj().mean((0, -1), True)
z[0].trace(); (z * m).any(-1); z.logsumexp(-1); torch.trapezoid(z); torch.dist(z, w)
"""
PRODUCTS = """
z @ w.mT; z @ w[0].mH; z[0] @ w[0, 0]; z[0, 0] @ w[0, 0]; z.bmm(w.mT); z[0].mm(w[0].T)
z[0].mv(w[0, 0]); z[0, 0].dot(w[0, 0]); z[0, 0].vdot(w[0, 0]); z[0, 0].outer(w[0, 1]); z.inner(w)
torch.linalg.vecdot(z, w); torch.kron(z[0], w[0]); torch.tensordot(z, w, ([1], [1]))
torch.addmm(z[0, :, :4], z[0], w[0].T, beta=2, alpha=1j); torch.baddbmm(z[..., :4], z, w.mT)
torch.einsum('bij,bkj->bik', z, w); torch.einsum('...j,kj', z, w[0]); torch.einsum('bij->jb', z)
torch.einsum('bij,bkj,kl->bil', z, w, z[0]); torch.einsum('bii->b', z[..., :4])
F.linear(z, w[0], z[0, :, 0]); F.conv1d(z, w[..., :2], z[:, 0, 0], padding=1)
F.conv2d(z[None], w[None, :, :2, :2], stride=2)
F.conv_transpose1d(z, w.transpose(0, 1), z[:, 0, 0]); F.conv1d(z, w[..., :3], padding='same')
torch.linalg.cross(z, w, dim=0); torch.linalg.matrix_power(z[..., :4], 3); z @ x.mT.to(z.dtype)
"""
TRANSFORMS = """
fft.fft(z, dim=1).mT.view(-1, 4); fft.rfft(input=x, n=6, norm=None)
fft.fft(z); fft.fft(x, 8, 0, 'ortho'); fft.ifft(z, 3, norm='forward'); fft.ifft(x, dim=1)
fft.rfft(x); fft.rfft(x, 4, 0, 'forward'); fft.irfft(z); fft.irfft(z, 5)
fft.irfft(z, 16, 1, 'ortho'); fft.irfft(x); fft.hfft(z); fft.hfft(z, 7, norm='forward')
fft.ihfft(x); fft.ihfft(x, 6, 0, 'ortho'); fft.fft2(z); fft.ifft2(z, (3, 8))
fft.rfft2(x, norm='ortho'); fft.irfft2(z, (6, 7)); fft.hfft2(z); fft.ihfft2(x); fft.fftn(x)
fft.fftn(z, (2, -1), (2, 0)); fft.ifftn(z, (4,)); fft.rfftn(x, dim=(2, 0))
fft.irfftn(z, dim=(2, 0), norm='forward'); fft.hfftn(z, norm='ortho'); fft.ihfftn(x); fft.fft(i)
fft.fft(z[0, 0]); fft.rfft(x.double()); fft.fftshift(z); fft.ifftshift(z, -1)
fft.fftshift(x, (0, 2)); fft.ifftshift(z * w); fft.fftfreq(x.shape[-1], 0.5)
fft.rfftfreq(x.shape[-1]); fft.fftfreq(4); fft.rfft(x - 3, 6).angle(); fft.fft(x - 3, dim=0).angle()
"""
SOLVERS = """
linalg.solve(z[..., :4], w); linalg.solve(z[0, :, :4], w[..., 0][0]); linalg.inv(z[..., :4])
linalg.solve(z[..., :4], w[..., 0]); linalg.solve(z[0, :, :4], w.mT, left=False)
z[:, :1, :1].inverse(); linalg.solve(x[..., :4], x[0])
linalg.inv(torch.eye(4).roll(1, 0) * w[..., :1]); x[..., :4].inverse()
linalg.solve_ex(z[..., :2, :2], w[:, :2])[0]; linalg.inv_ex(z[..., :3, :3])[1]
linalg.det(z[..., :4]); linalg.cholesky(z @ z.mH); linalg.cholesky((z @ z.mH).triu(), upper=True)
linalg.cholesky(x @ x.mT); linalg.cholesky_ex(z @ z.mH - 2 * torch.eye(4))[1]
torch.cholesky_solve(w, z[..., :4]); x[..., :4].det()
torch.cholesky_solve(w, z[..., :4], upper=True); linalg.solve_triangular(z[..., :4], w, upper=True)
torch.cholesky_inverse(linalg.cholesky(z @ z.mH)); linalg.slogdet(z[..., :4])[0]
x[..., :3, :3].slogdet()[1]
linalg.solve_triangular(z[..., :4], w.mT, upper=False, left=False, unitriangular=True)
linalg.det(z[..., :4] * torch.tensor([1, 0, 1, 1])); linalg.matrix_power(z[..., :2, :2], -2)
"""
SPELLINGS = """
fft.rfft(x, axis=0); fft.irfft(x=z, n=np.int64(6), axis=-2); fft.fft2(a=z, axis=(0, 1))
fft.fftn(x1=z, s=torch.Size([2, 3]), axis=np.array([1, 2]).tolist()); fft.fft(z, torch.tensor(6))
fft.fftshift(x=z, axis=1); fft.rfft(x, 4, out=z.new_empty(*x.shape[:2], 3))
z.sum(axis=1, keepdims=True); torch.istft(x=z, n_fft=6, hop_length=np.int32(2))
z.istft(n_fft=torch.tensor(6), hop_length=2)
torch.hann_window(window_length=x.shape[-1], requires_grad=False); fft.fftfreq(n=x.shape[-1], d=2)
torch.linspace(start=0, end=1, steps=x.shape[-1]); fft.fft(z, dim=1).mT.view(size=(-1, 4))
torch.vmap(fft.rfft)(x); torch.vmap(lambda a: fft.ifft(a, dim=0), 1, 2)(z)
torch.vmap(torch.vmap(fft.irfft))(z); torch.vmap(lambda a: torch.istft(a, 6, 2))(z)
torch.vmap(lambda a: a.stft(4, 2, return_complex=True))(x)
torch.vmap(lambda a, b: fft.fft2(a) * b, (0, None))(x, w[0])
torch.vmap(lambda a: torch.istft(a, 6, 2))(z[None]); x.chunk(2, -1)[1]; z.chunk(2, 2)[0]
x.tensor_split(3, -1)[1]; x.split([2, x.shape[-1] - 2], -1)[1]
x.split((x.shape[-1] + 1) // 2, -1)[1]; torch.std_mean(x, -1, keepdim=True)[1]
x.as_strided((*x.shape[:2], (x.shape[2] - 1) // 2, 3), (x.stride(0), x.stride(1), 2, 1))
z[0].as_strided((2, 4, z.shape[2] - 1), (1, z.stride(1), 1))
z[1:].as_strided((3,), (2,)); x.mT.as_strided((x.shape[0], 2, 2), (x.stride(0), 2, 3), 1)
z[:, :2, :2][torch.eye(2, dtype=torch.bool).expand(3, 2, 2)]
torch.bartlett_window(x.shape[-1]); linalg.pinv(torch.ones(2, 4) * 1j) @ z[:, :2]
"""
SIZES = """
x[..., : divmod(x.shape[-1], 2)[0]]; x[..., : np.ceil(x.shape[-1] / 2).astype(int)]
x[..., : int(torch.tensor(x.shape[-1]) * 0.5)]; x[..., : int(torch.tensor(x.shape)[-1]) - 1]
x / len(x); x[..., : int(x.shape[-1] * 0.7)]; x / math.sqrt(x.shape[-1]); x * float(x.shape[-1])
x[..., : -(-x.shape[-1] // 3)]; x * max((x.shape[-1] - 7) // 4, -5)
x[..., : round(x.shape[-1] / 2)]; x[..., : int(np.ceil(x.shape[-1] / 3))]
x[..., : math.floor(x.shape[-1] / 1.5)]; x * math.log(len(x))
x[..., : torch.ceil(torch.as_tensor(2 * x.shape[-1] / 3)).long()]; x * round(x.shape[-1] * 0.3)
F.pad(x, (0, torch.tensor(x.shape[-1]) // 2 + 1))
x.new_ones(int((torch.tensor(x.shape[-1]) / 4).ceil()))
fft.rfft(x, 2 ** math.ceil(math.log2(x.shape[-1])))
fft.fft(z, 1 << (2 * x.shape[-1] - 1).bit_length()); x[..., : 2 ** int(np.log2(x.shape[-1]))]
fft.rfft(x, int(2 ** np.ceil(np.log2(x.shape[-1]))))
fft.rfft(x, (2 ** torch.tensor(x.shape[-1]).log2().ceil()).int()); x[:, torch.arange(4) != 1]
x[..., : int(torch.arange(2, x.shape[-1])[-2])]; assign(z, (slice(None), torch.arange(4) > 1), 1j)
x * torch.tensor(x.shape[-1]).clamp(max=7).item()
x.narrow(-1, 1, torch.tensor(x.shape[-1]).int() - 2)
"""


ANY_SHAPE = """
fft.rfft(x, 8); fft.irfft(z); fft.fft(z, 5, norm='ortho'); fft.ifft2(z, norm='forward')
fft.irfft(z, 10); fft.rfft(x, 2 * x.shape[-1]); fft.hfft(z, norm='ortho'); fft.fft(x, dim=0)
fft.irfft(fft.rfft(x) * 2j, x.shape[-1]); fft.irfftn(z, x.shape); fft.fftfreq(x.shape[-1])
z.roll(2, -1); fft.fftshift(z); fft.ifftshift(x, -1); fft.rfftfreq(x.shape[-1]); z / x.shape[-1]
z.flatten(1); assign(torch.zeros_like(z), (..., slice(-2, None)), w[..., :2]); z.mean(); z.var(-1)
z @ w.mH; assign(z, (..., slice(1, z.shape[-1] // 2)), 0); z.new_ones(z.shape[-1]); z * z.numel()
torch.zeros_like(z).scatter_add(1, torch.tensor([[1], [3], [1], [0]]).expand_as(w), w); z.flip(-1)
F.pad(z, (1, z.shape[-1])); x.index_add(1, torch.tensor([2, 2, 0, 2]), x); z[:1].expand_as(w) * 1
torch.einsum('bij,bkj,bkl->bil', z, w, z); F.pad(z, (2, 1), 'reflect')
z[..., 1:] * w[..., :-1].conj(); torch.linspace(-1, 2, x.shape[-1]) * z
torch.hann_window(x.shape[-1]); torch.hamming_window(x.shape[-1], False, 0.6)
torch.blackman_window(x.shape[2], periodic=False); fft.irfft2(z, x.shape[1:], norm='ortho')
assign(x, (..., -1), 2); assign(x, (..., slice(1, None)), x[..., :-1]); assign(z, 0, w[-1])
assign(x, (..., slice(-3, 6)), 1); assign(x, (..., slice(x.shape[-1] // 2)), 0)
"""


def split_expressions(text):
    return [
        expression.strip() for line in text.strip().splitlines() for expression in line.split(";")
    ]
