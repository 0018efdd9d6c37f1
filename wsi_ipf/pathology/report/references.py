"""The literature that a report's Methods paragraph cites."""

import re

REFERENCES = {
    "otsu": "Otsu N. A threshold selection method from gray-level histograms. IEEE Trans Syst Man Cybern 1979;9:62-66.",
    "macenko": "Macenko M, et al. A method for normalizing histology slides for quantitative analysis. ISBI 2009.",
    "reinhard": "Reinhard E, et al. Color transfer between images. IEEE Comput Graph Appl 2001;21(5):34-41.",
    "timm": "Wightman R. PyTorch Image Models. 2019. doi:10.5281/zenodo.4414861.",
    "dinov2": "Oquab M, et al. DINOv2: learning robust visual features without supervision. TMLR 2024.",
    "densenet": "Huang G, et al. Densely connected convolutional networks. CVPR 2017.",
    "resnet": "He K, et al. Deep residual learning for image recognition. CVPR 2016.",
    "vgg": "Simonyan K, Zisserman A. Very deep convolutional networks for large-scale image recognition. ICLR 2015.",
    "inception_v3": "Szegedy C, et al. Rethinking the Inception architecture for computer vision. CVPR 2016.",
    "uni": "Chen RJ, et al. Towards a general-purpose foundation model for computational pathology. "
    "Nat Med 2024;30:850-862.",
    "virchow2": "Zimmermann E, et al. Virchow2: scaling self-supervised mixed magnification models in pathology. "
    "arXiv:2408.00738, 2024.",
    "prov-gigapath": "Xu H, et al. A whole-slide foundation model for digital pathology from real-world data. "
    "Nature 2024;630:181-188.",
    "discriminant": "Friedman JH. Regularized discriminant analysis. J Am Stat Assoc 1989;84:165-175.",
    "mil": "Ilse M, Tomczak JM, Welling M. Attention-based deep multiple instance learning. ICML 2018.",
    "adam": "Kingma DP, Ba J. Adam: a method for stochastic optimization. ICLR 2015.",
    "dcgan": "Radford A, Metz L, Chintala S. Unsupervised representation learning with deep convolutional generative "
    "adversarial networks. ICLR 2016.",
    "pggan": "Karras T, et al. Progressive growing of GANs for improved quality, stability, and variation. ICLR 2018.",
    "stylegan": "Karras T, et al. Analyzing and improving the image quality of StyleGAN. CVPR 2020.",
    "projected": "Sauer A, et al. Projected GANs converge faster. NeurIPS 2021.",
    "newcombe": "Newcombe RG. Confidence intervals for an effect size measure based on the Mann-Whitney statistic. "
    "Part 2: asymptotic methods and evaluation. Stat Med 2006;25:559-573.",
    "wilson": "Wilson EB. Probable inference, the law of succession, and statistical inference. "
    "J Am Stat Assoc 1927;22:209-212.",
    "calibration": "Van Calster B, et al. Calibration: the Achilles heel of predictive analytics. BMC Med 2019;17:230.",
    "permutation": "Ojala M, Garriga GC. Permutation tests for studying classifier performance. "
    "J Mach Learn Res 2010;11:1833-1863.",
    "williams": "Williams EJ. The comparison of regression variables. J R Stat Soc B 1959;21:396-399.",
    "delong": "DeLong ER, DeLong DM, Clarke-Pearson DL. Comparing the areas under two or more correlated receiver "
    "operating characteristic curves: a nonparametric approach. Biometrics 1988;44:837-845.",
}
BACKBONE_FAMILY = re.compile(r"(dinov2|densenet|resnet|vgg|inception_v3|uni|virchow2|prov-gigapath)\d*(?:$|[-.])")


class Citations:
    """The references of one page, numbered in the order in which its template cites them."""

    def __init__(self) -> None:
        self.references: list[str] = []

    def __call__(self, key: str) -> str:
        """Return a reference's number in brackets, after a space, or "" if none has this key."""
        if key not in REFERENCES:
            return ""
        if REFERENCES[key] not in self.references:
            self.references.append(REFERENCES[key])
        return f" [{self.references.index(REFERENCES[key]) + 1}]"

    def backbone(self, name: str) -> str:
        """Cite the paper of a backbone's family, such as `resnet` for `resnet18`, if it is known."""
        family = BACKBONE_FAMILY.match(name)
        return self(family[1]) if family else ""
